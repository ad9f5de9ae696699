"""Where a session's logs and reports go. Checked, and made absolute, before training starts."""

import os
from collections.abc import Sequence

from .._util import checks

StrPath = str | os.PathLike[str]


class Outputs:
    publish: str | None = None  # an older pickle has none

    def __init__(
        self,
        operation: str,
        tensorboard: StrPath | None,
        every: int,
        save: Sequence[StrPath],
        publish: StrPath | None = None,
    ) -> None:
        self.every = checks.integer(operation, "every", every, 1)
        self.tensorboard = (
            None if tensorboard is None else checks.local_path(operation, tensorboard, True)
        )
        self.save = [checks.local_path(operation, path, is_folder=False) for path in save]
        for path in self.save:
            checks.report_suffix(operation, path)
        self.publish = None if publish is None else checks.shared_folder(operation, publish)
