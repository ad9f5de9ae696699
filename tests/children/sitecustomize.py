"""Runs first in each process that a test starts, and saves a quarter of its start and exit.

That time is the garbage collector's, searching what torch and the trainers make as they are
imported. Objects that the program makes afterwards are collected as usual.
"""

import gc
import sys


def is_being_imported(name):
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


class FreezesLargeImports:
    @staticmethod
    def find_spec(*_):
        if any(map(is_being_imported, ["torch", "lightning", "transformers.trainer"])):
            gc.freeze()


sys.meta_path.insert(0, FreezesLargeImports)
