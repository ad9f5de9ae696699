"""From the stages of a step to a verdict."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._report import UNTIMED, Diagnosis, Sync
from . import advice
from .recording import Recording, Sample
from .stages import DRY_MS, Stage, add_up, steady_steps

MIN_STEPS = 3
WORTH_FIXING = 0.08  # of a step
SHORTEST_HELD_MS = 1.0  # in a shorter step, tracing and holding cost as much as they would find
_MODEL_TIMERS = ("forward", "loss", "backward", "optimizer")
_INPUT_SHARE_ON_A_CPU = 0.25
_LIKE_INPUT = re.compile(r"(^|[^a-z])(data|load|fetch|input|read|next)", re.IGNORECASE)


def input_timers(names: Sequence[str]) -> set[str]:
    """`data` and what is under it; where there is none, timers whose names say as much."""
    marked = {name for name in names if "data" in name.split("/")}
    return marked or {name for name in names if _LIKE_INPUT.search(name)}


@dataclass
class Budget:
    """Where the GPU's time in a step goes, other than to computing: by cause, then by timer."""

    lost: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    host: dict[str, float] = field(default_factory=dict)  # without the waits for the GPU

    def total(self, *causes: str) -> float:
        return sum(sum(self.lost[cause].values()) for cause in causes)

    def worst(self, cause: str) -> str:
        return max(self.lost[cause], key=self.lost[cause].__getitem__)


def _cause_of_idling(name: str, stage: Stage, exposed: float, has_input: bool) -> tuple[str, float]:
    """For a stage that is no input: why the GPU idles under it, and for how long at least."""
    if stage.busy is None:
        return "unknown", exposed
    idle = min(max(stage.device - stage.busy - stage.copying, stage.idle_after_sync), exposed)
    if stage.busy < DRY_MS + 0.02 * stage.device:  # it launches next to nothing
        return ("host" if has_input or name != UNTIMED else "mixed"), idle
    if stage.foreign < 0.5 * stage.working:
        return "launch", idle
    launches_last = stage.dry < 0.5 * stage.exposed
    return ("host" if has_input and (launches_last or stage.waiting) else "mixed"), idle


def _budget(stages: dict[str, Stage], inputs: set[str]) -> Budget:
    budget = Budget()
    for name, stage in stages.items():
        exposed, copying = stage.exposed, stage.copying
        if name in inputs:
            # Its waits are for copies. Device time beyond its host time is a copy's too.
            exposed = max(exposed - min(stage.waiting_exposed, copying), 0.0)
            copying = max(stage.device - exposed, 0.0)
            cause, idle = "input", exposed
        else:
            if stage.waiting_exposed > DRY_MS:
                exposed = min(exposed, stage.working_exposed)
            cause, idle = _cause_of_idling(name, stage, exposed, bool(inputs))
        budget.lost[cause][name] = idle
        budget.lost["transfer"][name] = copying
        budget.host[name] = max(stage.working, exposed) if stage.waiting else stage.host
    return budget


def find_syncs(samples: Sequence[Sample]) -> list[Sync]:
    traced = [sample for sample in samples if not sample.holds]
    waits: dict[tuple[str, int], list[float]] = defaultdict(list)
    calls: dict[tuple[str, int], tuple[bool, float, str]] = {}  # the longest that has a name
    for wait in (wait for sample in traced for wait in sample.waits):
        waits[wait.file, wait.line].append(wait.end - wait.begin)
        call = bool(wait.call), wait.end - wait.begin, wait.call
        calls[wait.file, wait.line] = max(calls.get((wait.file, wait.line), call), call)
    found = [
        Sync(*place, calls[place][2], len(times) / len(traced), sum(times) / len(traced))
        for place, times in waits.items()
    ]
    return sorted(found, key=lambda sync: -sync.wait_ms)


def _loader_cpu(recording: Recording, stages: Sequence[Stage]) -> float | None:
    working = sum(stage.working for stage in stages)
    if recording.loader_cpu is not None or not working:
        return recording.loader_cpu
    return 1 - sum(stage.off_cpu for stage in stages) / working


def _shortfall(recording: Recording, step_ms: float, waited_ms: float, predicted: float) -> float:
    """A loader that runs beside training takes the whole step for a batch; any other, its wait."""
    runs_beside = recording.loader_cpu is not None
    return (step_ms if runs_beside else waited_ms) / max(predicted, 0.01 * step_ms)


def _without_a_gpu(
    recording: Recording, stages: dict[str, Stage], inputs: set[str], step_ms: float
) -> Diagnosis:
    in_the_model = sum(s.host for name, s in stages.items() if name.split("/")[-1] in _MODEL_TIMERS)
    if not inputs and in_the_model < 0.9 * step_ms:
        return Diagnosis("undetermined", advice.ADD_DATA_TIMER)
    waited = sum(stages[name].host for name in inputs)
    if waited < _INPUT_SHARE_ON_A_CPU * step_ms:
        return Diagnosis("compute", advice.compute_on_a_cpu(waited / step_ms), step_ms)
    cpu = _loader_cpu(recording, [stages[name] for name in inputs])
    predicted = step_ms - waited
    shortfall = _shortfall(recording, step_ms, waited, predicted)
    return Diagnosis("input", advice.for_input(recording, cpu, shortfall), predicted)


def _why_unknown(recording: Recording, timer: str, step_ms: float) -> str:
    if not recording.is_sampled:
        return advice.for_unknown(timer, advice.TURN_SAMPLING_ON)
    if step_ms < SHORTEST_HELD_MS:
        return advice.for_unknown(timer, advice.LENGTHEN_STEPS)
    return advice.for_unknown(timer, advice.ADD_TIMERS if recording.samples else advice.RUN_LONGER)


def _within_the_loaders_pace(
    recording: Recording, verdict: tuple[str, str, float | None], waited_ms: float, step_ms: float
) -> tuple[str, str, float | None]:
    """Prefetching hides a loader's time only for as long as the rest of the step is slower."""
    cause, words, predicted = verdict
    pace = recording.prefetch_fetch_ms
    # Not for other host work: it may hold the GIL, and so be why fetching looks slow.
    if cause not in ("launch", "sync") or predicted is None or pace <= predicted:
        return verdict
    if pace < (1 - WORTH_FIXING) * step_ms:
        return cause, f"{words} {advice.LOADER_IS_NEXT}", pace
    words = advice.for_input(recording, recording.loader_cpu, pace / predicted)
    return "input", f"{words} {advice.for_next_cause(cause)}", step_ms - waited_ms


def _verdict(
    recording: Recording,
    stages: dict[str, Stage],
    budget: Budget,
    syncs: list[Sync],
    step_ms: float,
) -> tuple[str, str, float | None]:
    idle = budget.total("input", "host", "launch", "mixed")
    gpu_ms, host_ms = step_ms - idle, sum(budget.host.values())
    copy_ms = recording.prefetch_copy_ms
    if copy_ms is not None and copy_ms > 0.8 * step_ms:
        computing = gpu_ms - budget.total("transfer")
        if computing < (1 - WORTH_FIXING) * step_ms:
            return "transfer", advice.SEND_LESS, max(computing, copy_ms / 2)

    cause = max(("input", "host", "launch", "transfer", "mixed", "unknown"), key=budget.total)
    if idle + budget.total("transfer", "unknown") < WORTH_FIXING * step_ms:
        return "compute", advice.for_compute(stages), step_ms
    timer = budget.worst(cause)
    if cause == "transfer" and copy_ms is None:
        copying = budget.total("transfer")
        return cause, advice.OVERLAP_COPIES, max(gpu_ms - copying, copying, host_ms)
    if cause == "unknown":
        return "undetermined", _why_unknown(recording, timer, step_ms), None
    if syncs and host_ms <= gpu_ms:  # the host would keep ahead, if it were let
        return "sync", advice.for_sync(syncs), gpu_ms
    if cause == "mixed":
        return "undetermined", advice.for_mixed(timer, bool(budget.lost["input"])), None

    # With a sync, only the exposed part of the cause is in the step; without, all of it is.
    timers = list(budget.lost[cause]) if cause != "host" else [timer]
    saved = sum(budget.lost[cause][name] if syncs else budget.host[name] for name in timers)
    if cause == "transfer":  # what the GPU waits for on prefetch's stream is the loader's own work
        return "input", advice.LOADER_USES_THE_GPU, step_ms - budget.total("transfer")
    predicted = max(gpu_ms, step_ms - saved)
    if cause == "input":
        cpu = _loader_cpu(recording, [stages[name] for name in timers])
        shortfall = _shortfall(recording, step_ms, sum(budget.host[n] for n in timers), predicted)
        return cause, advice.for_input(recording, cpu, shortfall), predicted
    return cause, (advice.for_host if cause == "host" else advice.for_launch)(timer), predicted


def diagnose(recording: Recording) -> tuple[Diagnosis, dict[str, Stage]]:
    steps = steady_steps(recording)
    if len(steps) < MIN_STEPS:
        return Diagnosis("undetermined", advice.RUN_MORE_STEPS), {}
    step_ms = statistics.fmean(step.ms for step in steps)
    samples = [s for s in recording.samples if s.step.on_gpu == steps[-1].on_gpu]
    # A sample that fell on a compilation or an evaluation says nothing of the other steps.
    longest = 3 * max(step.ms for step in steps) + 1
    samples = [sample for sample in samples if sample.step.ms <= longest]
    stages = add_up(steps, samples)
    inputs = input_timers(list(stages))
    known = [stage.busy for name, stage in stages.items() if name not in inputs]
    is_unused = None not in known and sum(filter(None, known)) < DRY_MS + 0.002 * step_ms
    if not steps[-1].on_gpu or (is_unused and not find_syncs(samples)):
        return _without_a_gpu(recording, stages, inputs, step_ms), stages

    budget, syncs = _budget(stages, inputs), find_syncs(samples)
    idle = {
        name: ms if name in inputs else min(ms, stages[name].sure_idle)
        for cause in ("input", "host", "launch", "mixed")
        for name, ms in budget.lost[cause].items()
    }
    shown = {k: ms for k, ms in sorted(idle.items(), key=lambda i: -i[1]) if ms > 0.002 * step_ms}
    verdict = _verdict(recording, stages, budget, syncs, step_ms)
    verdict = _within_the_loaders_pace(recording, verdict, budget.total("input"), step_ms)
    return Diagnosis(*verdict, sum(shown.values()), shown, syncs), stages
