"""`torchpace run`: a script as `python` would run it, timed."""

import argparse
import builtins
import functools
import os
import runpy
import sys
import types
from typing import Any

from .._auto.outputs import Outputs
from .._util import checks
from .._util.ranks import has_group
from .._util.terminal import say
from .._util.warn import PACKAGE_FOLDER, harmless


def script_of(operation: str, args: argparse.Namespace) -> list[str]:
    """The script or module, and its own arguments."""
    command: list[str] = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not command:
        raise ValueError(
            f"{operation}: name a script, as in `torchpace {operation} train.py --lr 0.1`"
        )
    if not args.module and not os.path.isfile(target := command[0]):
        raise ValueError(f"{operation}: {target} is no file; for a module, write -m {target}")
    return command


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, help="the script, and its own arguments"
    )


class Run:
    """Making one checks the arguments."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._command = script_of("run", args)
        self._is_module = args.module
        self._outputs = Outputs("run", args.tensorboard, args.every, args.save)
        self._all_ranks = args.all_ranks
        self._warmup = checks.integer("run", "--warmup", args.warmup, 0)
        self._steps = (
            None if args.steps is None else checks.integer("run", "--steps", args.steps, 1)
        )
        self._limit: Any = None
        self._samples = not args.no_sample
        self._pid = os.getpid()
        self._session: Any = None
        self._has_finished = False

    @harmless("nothing is timed")
    def _start(self) -> None:
        """Runs once the script has imported torch, so that what it sets first still counts."""
        import torch.distributed as dist

        from .._auto.limit import StepLimit
        from .._auto.session import Session
        from .._metrics.registry import default, default_recorder
        from .._runtime import process

        default.reset(warmup=self._warmup, sample=self._samples)
        self._session = Session(self._outputs)
        self._session.start()
        default_recorder.core.began_ns = process.began_ns()
        self._limit = self._steps and StepLimit(self._steps)
        if self._all_ranks and dist.is_available():
            destroy = dist.destroy_process_group

            @functools.wraps(destroy)
            def report_then_destroy(group: Any = None) -> None:
                if group is None or group is dist.group.WORLD:
                    self._finish(crashed=_is_a_crash(sys.exc_info()[1]))
                destroy(group)

            dist.destroy_process_group = report_then_destroy

    @harmless("there is no report")
    def _finish(self, crashed: bool) -> None:
        if self._has_finished or os.getpid() != self._pid:
            return
        self._has_finished = True
        if self._limit:
            self._limit.remove()
        if self._session is not None:
            # After a crash, the other ranks may never get to a collective.
            self._session.finish(self._all_ranks and has_group() and not crashed)
        elif "torch" not in sys.modules:
            say("torchpace: the script did not import torch, so nothing was timed")

    def execute(self) -> int:
        from .._runtime.process import when_imported

        when_imported("torch", self._start)
        sys.argv = self._command
        try:
            _execute(self._command[0], self._is_module)
        except SystemExit as request:
            self._finish(crashed=_is_a_crash(request))
            raise
        except BaseException as error:
            self._finish(crashed=True)
            frames = _without_our_frames(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.excepthook = lambda *_: None
            raise  # so that Python ends as it would have, after Ctrl-C by that signal
        self._finish(crashed=False)
        return 0


def _is_a_crash(error: BaseException | None) -> bool:
    return error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None


def _without_our_frames(frames: types.TracebackType | None) -> types.TracebackType | None:
    """Those that only pass a call on. Where we raised the error ourselves, the rest stay."""
    files = __file__, os.path.join(PACKAGE_FOLDER, "_auto", "instruments.py")
    kept = []
    while frames is not None:
        kept += [frames] * (frames.tb_frame.f_code.co_filename not in files)
        frames = frames.tb_next
    for each in reversed(kept):
        each.tb_next, frames = frames, each
    return frames


def _execute(target: str, is_module: bool) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if is_module:
        sys.path[0] = os.getcwd()
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        return
    sys.path[0] = os.path.dirname(os.path.realpath(target))
    main.__file__ = os.path.abspath(target)
    with open(target, "rb") as file:
        code = compile(file.read(), main.__file__, "exec")
    exec(code, vars(main))


def add_commands(commands: Any) -> None:
    run = commands.add_parser(
        "run", help="time an unmodified script and say why its GPU waits", allow_abbrev=False
    )
    run.add_argument("--tensorboard", metavar="FOLDER", help="write TensorBoard logs there")
    run.add_argument("--every", type=int, default=50, help="steps in each logged window (50)")
    run.add_argument(
        "--save", action="append", default=[], metavar="FILE", help="save as .json or .html"
    )
    run.add_argument(
        "--all-ranks", action="store_true", help="merge the ranks' reports, with one collective"
    )
    run.add_argument(
        "--warmup", type=int, default=0, metavar="STEPS", help="steps to leave out (0)"
    )
    run.add_argument(
        "--no-sample", action="store_true", help="turn off the gauge, which looks at the GPU"
    )
    run.add_argument("--steps", type=int, metavar="N", help="end the script after N steps")
    add_script_arguments(run)
    run.set_defaults(command=Run)
