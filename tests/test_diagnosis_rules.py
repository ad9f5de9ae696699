"""The rules, on timelines that benchmarks/bench_diagnosis.py recorded on the simulator."""

import dataclasses
import gzip
import json

import pytest

from helpers import TESTS
from torchpace._diagnosis.recording import Recording, Sample, Span, Step, Wait, step_from
from torchpace._diagnosis.rules import diagnose
from torchpace._diagnosis.straggler import across_ranks, outline


def revived(fields):
    samples = [
        Sample(**s | {"step": step_from(s["step"]), "waits": [Wait(*wait) for wait in s["waits"]]})
        for s in fields["samples"]
    ]
    return Recording(
        **fields | {"steps": list(map(step_from, fields["steps"])), "samples": samples}
    )


RECORDED = [
    (truth, revived(fields))
    for truth, fields in json.loads(
        gzip.decompress((TESTS / "data/timelines.json.gz").read_bytes())
    )
]


def made(*stages, count=20):
    """Steps in which the GPU never lags, from (name, milliseconds) or (name, function of step)."""
    steps, now = [], 0.0
    for number in range(count):
        begin, spans = now, []
        for name, ms in stages:
            end = now + (ms(number) if callable(ms) else ms)
            spans += [Span(name, (now, None), (end, None))] * bool(name)
            now = end
        steps.append(Step(number, (begin, None), (now, None), spans))
    return Recording(steps)


@pytest.mark.parametrize(("truth", "recording"), RECORDED, ids=[truth for truth, _ in RECORDED])
def test_recorded_loops_get_their_true_verdict_and_never_a_wrong_one_with_less(truth, recording):
    assert diagnose(recording)[0].bottleneck == truth
    unheld = dataclasses.replace(recording, samples=[s for s in recording.samples if not s.holds])
    assert diagnose(unheld)[0].bottleneck in (truth, "undetermined")


@pytest.mark.parametrize(
    ("row", "idle", "under", "predicted"),
    [
        (0, 0, None, 10),
        (1, 5, "data", 10),
        (2, 8.3, "train", 2),
        (3, 4, "data", 10),
        (4, 1, "data", 10),
        (5, 8, "data", 10),
    ],
)
def test_the_six_signatures(row, idle, under, predicted):
    found = diagnose(RECORDED[row][1])[0]
    assert found.idle_ms == pytest.approx(idle, abs=0.7)
    assert next(iter(found.idle_by_timer), None) == under
    assert found.predicted_step_ms == pytest.approx(predicted, rel=0.1)
    assert bool(found.syncs) == (row >= 3)


@pytest.mark.parametrize(
    ("cores", "fix"),
    [
        (16, "Raise num_workers from 2 to 10."),
        (4, "about 11 cores and this process has 4: raise num_workers to 4,"),
    ],
)
def test_advice_says_how_many_workers_it_takes(monkeypatch, cores, fix):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    recording = dataclasses.replace(made(("data", 19), ("train", 5)), workers=2, loader_cpu=1.0)
    assert fix in diagnose(recording)[0].advice


@pytest.mark.parametrize(
    ("fetch_ms", "verdict", "predicted"), [(6, "launch", 6), (10.3, "input", 10.4)]
)
def test_no_gain_is_promised_that_a_prefetched_loader_cannot_feed(fetch_ms, verdict, predicted):
    found = diagnose(dataclasses.replace(RECORDED[2][1], prefetch_fetch_ms=fetch_ms))[0]
    assert (found.bottleneck, found.predicted_step_ms) == (
        verdict,
        pytest.approx(predicted, rel=0.1),
    )


def test_advice_tells_storage_from_cpu():
    advice = [diagnose(r)[0].advice for truth, r in RECORDED if truth == "input"]
    assert "short of CPU" in advice[0] and "shards.pack()" in advice[1]


@pytest.mark.parametrize(
    ("stages", "verdict", "predicted"),
    [
        ([("data", 20), ("train", 5)], "input", 5),
        ([("data", 1), ("train", 19)], "compute", 20),
        ([("epoch/load_batch", 20), ("train", 5)], "input", 5),
        ([("data", lambda step: 500 if step < 5 else 1), ("train", 19)], "compute", 20),
        ([("data", lambda step: 500 if step == 15 else 1), ("train", 19)], "compute", 20),
        ([("data", lambda step: 90 if step % 6 == 5 else 0), ("train", 10)], "input", 10),
        ([("", 20), ("train", 5)], "undetermined", None),
        ([("", 1), ("forward", 19)], "compute", 20),
    ],
)
def test_without_a_gpu_and_with_slow_steps(stages, verdict, predicted):
    found = diagnose(made(*stages))[0]
    assert (found.bottleneck, found.idle_ms) == (verdict, None)
    assert found.predicted_step_ms == pytest.approx(predicted)
    assert ('"data"' in found.advice) == (verdict == "undetermined")


def verdict_of(*ranks):
    found = [diagnose(made(*stages)) for stages in ranks]
    return across_ranks([each[0] for each in found], [outline(each[1]) for each in found])


@pytest.mark.parametrize("others", [1, 3])
def test_the_ranks_that_wait_are_not_blamed(others):
    waiting = [("data", 1), ("backward", 20), ("log", 0)]
    found = verdict_of(*[waiting] * others, [("data", 1), ("backward", 10), ("log", 10)])
    assert (found.bottleneck, found.predicted_step_ms) == ("straggler", pytest.approx(11))
    assert (found.straggler.rank, found.straggler.stage) == (others, "log")
    assert verdict_of(waiting, waiting).bottleneck == "compute"
