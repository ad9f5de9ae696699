import os
import sys

from . import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
