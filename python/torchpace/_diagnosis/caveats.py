"""Where a report's tables hold something that its verdict leaves out."""

from .._report import Report
from .rules import input_timers
from .stages import Stage

_FEWEST_STEPS = 20
_WORTH_SAYING = 0.05  # of the run


def caveats(report: Report, stages: dict[str, Stage], held_steps: int) -> list[str]:
    notes = []
    if held_steps > 0.001 * report.steps:
        notes.append(
            f"the diagnosis held the GPU back in {held_steps} steps, which shows in their times; "
            "for exact extremes and high percentiles, use reset(sample=False) or run --no-sample"
        )
    step_ms = sum(stage.device for stage in stages.values())
    if report.rank is None or report.steps < _FEWEST_STEPS or not step_ms:
        return notes
    usual = sum(stages[name].device for name in input_timers(list(stages))) / step_ms
    shares = [t.share or 0 for name, t in report.timers.items() if name.split("/")[-1] == "data"]
    if sum(shares) > usual + _WORTH_SAYING:
        notes.append(
            f"input takes {sum(shares):.0%} of the run but {usual:.0%} of the steps that the "
            "verdict is on. If the rest is at each epoch's start, try persistent_workers=True"
        )
    return notes
