"""`compare` ranks only what can be compared, and fails only what is no noise."""

import dataclasses
import json
import os
import subprocess
import sys
import warnings

import pytest
import torch

import torchpace as tp
from helpers import TESTS, host_work, python

STORED = tp.Report.load(TESTS / "data/v1/report.json")


def made(ms, parts=(1,) * 8, rates=("samples",), disturbance=0.0, **context):
    mean = ms * sum(parts) / len(parts)
    return dataclasses.replace(
        STORED,
        step_ms=dataclasses.replace(STORED.step_ms, mean=mean),
        rates=dict.fromkeys(rates, 1e3 / mean),
        trend=[dataclasses.replace(STORED.trend[0], mean_ms=ms * part) for part in parts],
        context=context,
        _disturbance=disturbance,
    )


def test_keywords_are_labels_and_what_differs_is_shown():
    result = tp.compare(old=made(10, workers=0, gpu="A"), new=made(5, workers=4, gpu="A"))
    assert (result.reference, result.best.label) == ("old", "new")
    assert result.to_dict()["differences"] == [["workers", "0", "4"]]
    assert "what differs" in str(result) and "<td>workers</td>" in result._repr_html_()


def test_steps_a_second_rank_no_runs_whose_batches_differ(tmp_path):
    for size, ms in (1, 1), (16, 5):
        tp.reset()
        for _ in tp.watch([torch.ones(size, 4)] * 20):
            host_work(ms)
            tp.step()
        tp.report().save(tmp_path / f"{size}.json")
    with pytest.warns(RuntimeWarning, match="its batches differ"):
        result = tp.compare(tmp_path / "1.json", tmp_path / "16.json")
    assert (result.entries[1].change, result.entries[1].within_noise) == (None, True)
    done = python("-m", "torchpace", "compare", "1.json", "16.json", "--fail-over=5", cwd=tmp_path)
    assert "No ranking" in done.stdout and "Fastest" not in done.stdout


def test_a_sweep_ranks_no_such_settings_either():
    def run(size):
        for _ in tp.watch([torch.ones(size)] * 5):
            tp.step()

    assert "No ranking" in str(tp.sweep(run, size=[1, 2], repeats=2))


@pytest.mark.parametrize(
    ("rates", "shapes", "words"),
    [
        ((), [None, None], "cannot tell"),
        ((), [{"x": [4]}, None], "cannot tell"),
        ((), [{"x": [4]}, {"x": [4]}], None),
        (("samples",), [{"x": [4, 8]}, {"x": [16, 8]}], None),
        (("samples",), [{"x": [4, 8]}, {"x": [4, 64]}], "other shapes"),
        (("tokens",), [{"x": [4, 8]}, {"x": [4, 64]}], None),
    ],
)
def test_it_warns_where_it_cannot_tell(rates, shapes, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = tp.compare(*(made(10, rates=rates, batch_shapes=each) for each in shapes))
    assert [words in str(each.message) for each in caught] == [True] * bool(words)
    assert ("Warning" in str(result)) == bool(words)


@pytest.mark.parametrize(
    ("other", "is_noise"),
    [
        (made(11.8), False),
        (made(11.8, (1, 1, 1, 3, 1, 1, 1, 1)), False),
        (made(10, (4, 1, 1, 1, 1, 1, 1, 1)), True),
        (made(10, (1, 1, 1, 4, 1, 1, 1, 1)), True),
        (made(10, (1, 1, 1, 1, 1.3, 1.4, 1.4, 1.4)), True),
        (made(14, disturbance=0.4), True),
        (made(25, disturbance=0.4), False),
    ],
    ids=["15%", "15% and a hiccup", "start-up", "a hiccup", "drift", "busy", "busy and slower"],
)
def test_what_counts_as_noise(other, is_noise):
    result = tp.compare(made(10), other)
    assert result.entries[1].change < -0.1 and result.entries[1].within_noise == is_noise
    assert ("machine was busy" in str(result)) == bool(is_noise and other._disturbance)


def test_other_programs_on_the_cores_are_noticed(tmp_path):
    source = """
import helpers, torchpace as tp
for _ in range(50):
    helpers.host_work(10)
    tp.step()
print(tp.report()._disturbance)
"""
    spin = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        assert float(python("-c", source).stdout) > 0.2
    finally:
        for process in others:
            process.kill()
            process.wait()


def test_repeats_are_a_group_as_a_list_a_folder_or_a_pattern(tmp_path):
    drifting = (1, 1, 1, 1, 1.2, 1.2, 1.2, 1.2)
    old, new = ([made(ms * x, drifting) for x in (1, 1.02, 0.98, 1.01, 0.99)] for ms in (10, 12))
    assert tp.compare(old[0], new[0]).entries[1].within_noise
    result = tp.compare(old=old, new=new)
    assert (result.entries[1].change, result.entries[1].within_noise) == (
        pytest.approx(-1 / 6),
        False,
    )
    (tmp_path / "old [1]").mkdir()
    for i, (a, b) in enumerate(zip(old, new, strict=True)):
        a.save(tmp_path / "old [1]" / f"{i}.json")
        b.save(tmp_path / f"new-{i}.json")
    command = ["-m", "torchpace", "compare", "--json", "--fail-over=5", "old [1]", "new-*.json"]
    entries = json.loads(python(*command, cwd=tmp_path, code=1).stdout)["entries"]
    assert [entry["spread"] for entry in entries] == [entry.spread for entry in result.entries]


def test_bad_groups_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"a list of repeats of those, not \[\]"):
        tp.compare(a=made(1), b=[])
    with pytest.raises(ValueError, match=r"has no \.json report"):
        tp.compare(made(1), tmp_path)
    with pytest.warns(RuntimeWarning, match="repeats in b have different batches"):
        tp.compare(a=made(1), b=[made(1, batch_size=1), made(1, batch_size=2)])
