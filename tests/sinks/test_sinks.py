import json
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import torchpace as tp
from helpers import (
    PRELUDE,
    about,
    eventually,
    gpu_work,
    python_environment,
    read_tensorboard,
    script,
)


def run_steps(count, device="cpu"):
    for value in torch.arange(1.0, count + 1).to(device):
        with tp.gpu_timer("train"):
            tp.meter("loss").update(value)
        tp.step(samples=4)


def means(rows):
    return [(step, scalars["loss"]) for step, scalars in rows]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_sink_gets_the_means_of_its_own_windows(logged, device):
    fours, sixes = logged(every=4), logged(every=6)
    run_steps(13, device)
    tp.flush()
    tp.flush()
    assert means(fours) == [(4, 2.5), (8, 6.5), (12, 10.5), (13, 13)]
    assert means(sixes) == [(6, 3.5), (12, 9.5), (13, 13)]


@pytest.mark.gpu
def test_late_values_keep_the_step_and_wall_time_of_their_window(add_sink, tmp_path):
    add_sink(tp.TensorBoardSink(tmp_path), every=2)
    values = torch.arange(6.0).cuda()
    gpu_work(500)
    for i, value in enumerate(values):
        with tp.gpu_timer("train"):
            gpu_work(1 + i)
        tp.meter("loss").update(value)
        tp.step(100 + i, samples=3)
    queued = time.time()
    tp.flush()
    tags = read_tensorboard(tmp_path)
    memory = {f"memory/{level}_bytes" for level in ("host", "allocated", "peak", "reserved")}
    assert set(tags) == {
        "step_ms",
        "host_ms/train",
        "device_ms/train",
        "rate/samples",
        "loss",
        *memory,
    }
    assert [(e.step, e.value) for e in tags["loss"]] == [(101, 0.5), (103, 2.5), (105, 4.5)]
    assert [e.value for e in tags["device_ms/train"]] == [about(1.5), about(3.5), about(5.5)]
    assert tags["rate/samples"][0].value == about(2000)
    assert all(queued - 1 < e.wall_time <= queued for e in tags["step_ms"])


def test_the_users_own_writer_is_used_and_left_open(add_sink, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        add_sink(tp.TensorBoardSink(writer), every=2)
        run_steps(3)
        tp.flush()
        assert [e.value for e in read_tensorboard(tmp_path)["loss"]] == [1.5, 3]
        writer.add_scalar("mine", 1, 1)
    assert "mine" in read_tensorboard(tmp_path)


def test_json_lines_append_after_a_torn_line_and_keep_names_as_text(add_sink, tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"torn')
    add_sink(tp.JsonSink(path), every=2)
    tp.meter('a"\n').update(1)
    tp.meter("step_ms").update(-1)
    run_steps(2)
    tp.flush()
    torn, line = path.read_text().splitlines()
    row = json.loads(line)
    assert (torn, row["version"], row["step"], row["rank"]) == ('{"torn', 1, 2, 0)
    assert (row["scalars"]['a"\n'], row["scalars"]["meter/step_ms"]) == (1, -1)
    assert row["scalars"]["step_ms"] > 0


def test_dllogger_format(add_sink, tmp_path):
    add_sink(tp.JsonSink(tmp_path / "log", format="dllogger"), every=2)
    run_steps(2)
    tp.flush()
    prefix, text = (tmp_path / "log").read_text().split(" ", 1)
    row = json.loads(text)
    assert list(row) == ["timestamp", "datetime", "elapsedtime", "type", "step", "data"]
    assert all(isinstance(row[key], str) for key in ("timestamp", "datetime", "elapsedtime"))
    assert (prefix, row["type"], row["step"], row["data"]["loss"]) == ("DLLL", "LOG", 2, 1.5)


def test_the_console_gets_one_escaped_line_a_window(add_sink, capsys):
    add_sink(tp.ConsoleSink(), every=2)
    tp.meter("\x1b[31m").update(1)
    run_steps(2)
    tp.flush()
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("step 2 | step_ms") and "loss 1.5" in line and r"\x1b[31m 1" in line


def test_a_sink_that_raises_costs_one_warning_and_a_count(add_sink, logged):
    def flaky(step, scalars):
        if step <= 3:
            raise SystemExit("no network")

    add_sink(flaky, every=1)
    rows = logged(every=1)
    with pytest.warns(RuntimeWarning, match="flaky failed with SystemExit: no network") as caught:
        run_steps(5)
        tp.flush()
    assert (len(caught), len(rows), tp.report().skipped) == (1, 5, {"sink_dropped": 3})


def test_a_stuck_sink_holds_up_neither_training_nor_other_sinks(add_sink, logged):
    release, threads, written = threading.Event(), set(), []

    def stuck(step, scalars):
        threads.add(threading.current_thread())
        release.wait()
        written.append(step)

    add_sink(stuck, every=1)
    rows = logged(every=1000)
    with pytest.warns(RuntimeWarning, match="4096 windows behind") as caught:
        run_steps(10_000)
        tp.flush(timeout=0.1)
    assert eventually(lambda: len(rows) == 10)
    release.set()
    tp.flush()
    assert len(caught) == 1
    assert threading.current_thread() not in threads
    assert 0 < tp.report().skipped["sink_dropped"] == 10_000 - len(written)


def test_a_full_disk_leaves_whole_records_and_writing_resumes(tmp_path):
    done = script(
        """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        tp.add_sink(tp.JsonSink(sys.argv[1] + "/log.jsonl"), every=1)
        tp.add_sink(tp.TensorBoardSink(sys.argv[1]), every=1)
        for i in range(60):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000 if i < 50 else -1, -1))
            tp.meter("loss").update(i)
            tp.step()
            tp.flush()
        result(tp.report().skipped["sink_dropped"])
        """,
        tmp_path,
    )
    json_steps = [row["step"] for row in lines_of(tmp_path / "log.jsonl")]
    board_steps = [event.step for event in read_tensorboard(tmp_path)["loss"]]
    assert json_steps[-10:] == board_steps[-10:] == list(range(51, 61))
    assert 0 < done.result == 120 - len(json_steps) - len(board_steps)
    assert done.stderr.count("RuntimeWarning") == 2


@pytest.mark.parametrize("ending", ["pass", "raise KeyError"])
def test_the_last_window_is_written_once_at_exit(tmp_path, device, ending):
    script(
        f"""
        import multiprocessing
        tp.add_sink(tp.JsonSink(sys.argv[1]), every=4)
        for value in torch.arange(6.0).to("{device}"):
            tp.meter("loss").update(value)
            tp.step()
        if os.fork() == 0:
            tp.step(), tp.step(), tp.flush()
            sys.exit()
        os.wait()
        {ending}
        """,
        tmp_path / "log.jsonl",
        code=int(ending != "pass"),
    )
    rows = lines_of(tmp_path / "log.jsonl")
    assert [(row["step"], row["scalars"]["loss"]) for row in rows] == [(4, 1.5), (6, 4.5)]


def test_a_forked_process_writes_the_last_window_of_its_own_sinks(tmp_path):
    script(
        """
        import multiprocessing
        def train():
            tp.add_sink(tp.JsonSink(sys.argv[1]))
            tp.meter("loss").update(3)
        process = multiprocessing.get_context("fork").Process(target=train)
        process.start()
        process.join()
        """,
        tmp_path / "log.jsonl",
    )
    assert [row["scalars"] for row in lines_of(tmp_path / "log.jsonl")] == [{"loss": 3}]


def test_after_kill_9_the_log_is_whole_lines(tmp_path):
    path = tmp_path / "log.jsonl"
    source = "tp.add_sink(tp.JsonSink(sys.argv[1]), every=1)\n"
    source += "while True: tp.meter('x').update(1); tp.step(); time.sleep(0.0005)"
    command = [sys.executable, "-c", PRELUDE + source, path]
    with subprocess.Popen(command, env=python_environment()) as process:
        has_grown = eventually(lambda: path.exists() and path.stat().st_size > 20_000, 60)
        process.send_signal(signal.SIGKILL)
    steps = [row["step"] for row in lines_of(path)]
    assert has_grown and steps == list(range(1, len(steps) + 1))


def test_reset_writes_what_it_has_and_remove_stops_a_sink():
    rows = []
    handle = tp.add_sink(lambda *row: rows.append(row), every=10)
    run_steps(3)
    tp.reset()
    run_steps(1)
    handle.remove()
    run_steps(20)
    tp.flush()
    assert means(rows) == [(3, 2), (1, 1)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tp.add_sink("runs"), TypeError, "'runs' is no sink; pass TensorBoardSink"),
        (lambda: tp.add_sink(tp.ConsoleSink), TypeError, "is no sink"),
        (lambda: tp.add_sink(print, every=0), ValueError, "every must be .* at least 1, not 0"),
        (lambda: tp.TensorBoardSink(__file__), ValueError, "is a file"),
        (lambda: tp.TensorBoardSink("s3://bucket"), ValueError, "not local"),
        (lambda: tp.JsonSink("/"), ValueError, "is a folder"),
        (lambda: tp.JsonSink("log", format="csv"), ValueError, "dllogger"),
    ],
)
def test_mistakes_get_errors_that_name_the_fix(call, error, message):
    with pytest.raises(error, match=message):
        call()
