"""One process that publishes."""

import os
import signal
import textwrap

import pytest

import torchpace as tp
from helpers import script
from jobs import seen, states

pytestmark = pytest.mark.slow
LOOP = """
def train(steps, seconds=0.01):
    for _ in range(steps):
        with tp.gpu_timer('tr"ain \\u00e9'):
            time.sleep(seconds)
        tp.meter("loss").update(2)
        tp.step(samples=4)
def beat(): return json.loads(open(sys.argv[1] + "/rank-00000.jsonl").readline())
from helpers import eventually
"""


def run(source, folder, **options):
    return script(LOOP + textwrap.dedent(source), folder, **options)


def test_a_finished_job_has_the_whole_report_in_one_file(tmp_path):
    source = "tp.publish(sys.argv[1]); train(30); result(tp.report().to_dict())"
    own, report = run(source, tmp_path / "a" / "b").result, tp.Report.load(tmp_path / "a" / "b")
    same = ("steps", "step_ms", "timers", "meters", "rates", "rank", "context")
    assert {name: report.to_dict()[name] for name in same} == {name: own[name] for name in same}
    assert os.listdir(tmp_path / "a" / "b") == ["rank-00000.jsonl"]
    assert states(seen(tmp_path / "a" / "b")) == ["finished"]


def test_after_sigkill_the_report_is_recent(tmp_path):
    source = "tp.publish(sys.argv[1], every_s=0.5); train(50, 0.05); os.kill(os.getpid(), 9)"
    run(source, tmp_path, code=-9)
    assert 40 <= tp.Report.load(tmp_path).steps <= 50
    assert states(seen(tmp_path, lambda job: states(job) == ["lost"])) == ["lost"]


def test_the_default_threshold_follows_the_pace(tmp_path):
    source = """
        tp.publish(sys.argv[1], every_s=0.05)
        limits = []
        for steps, seconds in (1, 0), (1, 3), (1, 3):
            train(steps, seconds)
            eventually(lambda: os.path.exists(sys.argv[1] + "/rank-00000.jsonl"))
            eventually(lambda: beat()["step"] > len(limits))
            limits.append(beat()["hang_after_s"])
        result(limits)
    """
    assert run(source, tmp_path).result == [600, 600, pytest.approx(33, abs=3)]


def test_an_evaluation_with_no_timers_is_no_hang(tmp_path):
    source = """
        model = torch.nn.Sequential(*[torch.nn.Linear(200, 200), torch.nn.GELU()] * 4)
        tp.publish(sys.argv[1], every_s=0.1, hang_after_s=1.5)
        train(3)
        began, x = time.time(), torch.ones(500, 200)
        while time.time() - began < 3:
            model(x)
        print("then", file=sys.stderr)
        time.sleep(3)
    """
    before, _, after = run(source, tmp_path).stderr.partition("then")
    assert "hung" not in before and after.count("Rank 0 is hung") == 1


@pytest.mark.parametrize(
    ("folder", "trouble", "words"),
    [
        ("/dev/null/job", "", "Not a directory"),
        ("job", "resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))", "File too large"),
        ("", "os.mkfifo(sys.argv[1] + '/rank-00000.jsonl')", "has not ended"),
    ],
    ids=["missing", "full", "stuck"],
)
def test_a_failing_file_system_costs_one_warning(tmp_path, folder, trouble, words):
    source = f"""
        import resource, warnings
        warnings.simplefilter("error", RuntimeWarning)
        {trouble}
        tp.publish(sys.argv[1], every_s=0.05)
        train(30)
        result(tp.report().steps)
    """
    done = run(source, tmp_path / folder)
    assert done.result == 30 and done.stderr.count("torchpace") == 1 and words in done.stderr
    assert not list(tmp_path.rglob("*.partial"))


def test_forks_resets_a_removed_folder_and_a_second_call_do_no_harm(tmp_path):
    source = """
        import shutil
        tp.publish(sys.argv[1], every_s=0.01)
        for _ in range(10):
            train(2)
            if not (child := os.fork()):
                train(1)
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
            shutil.rmtree(sys.argv[1], ignore_errors=True)
            tp.reset()
        tp.publish(sys.argv[1], every_s=0.02)
        train(7)
        raise KeyError
    """
    run(source, tmp_path, code=1)
    report = tp.Report.load(tmp_path)
    assert (report.steps, report.notes[0]) == (7, "rank 0 ended with KeyError")


def test_a_signal_publishes_the_last_state(tmp_path):
    source = "tp.publish(sys.argv[1], every_s=99); train(9); os.kill(os.getpid(), 15); print('on')"
    assert run(source, tmp_path, code=-signal.SIGTERM).stdout == ""
    report = tp.Report.load(tmp_path)
    assert (report.steps, report.notes[0]) == (9, "rank 0 ended with SIGTERM")


@pytest.mark.simulator
def test_under_nccl_the_waits_and_the_unfinished_collective_are_published(tmp_path):
    source = """
        import torch.distributed as dist
        from jobs import seen
        tp.publish(sys.argv[1], every_s=0.1, hang_after_s=1)
        grads = torch.empty(5_000_000, device="cuda")
        with simcuda.nccl(), simcuda.settings(nccl_bytes_per_second=1e9, move_limit=1000):
            for _ in range(40):
                with tp.gpu_timer("train"):
                    gpu_work(10)
                    dist.all_reduce(grads)
                tp.step()
                torch.cuda.synchronize()
            with simcuda.settings(nccl_bytes_per_second=5e6):
                dist.all_reduce(grads)
            views = []
            look = lambda: views.append(seen(sys.argv[1], lambda j: j.ranks[0].state != "running"))
            (thread := threading.Thread(target=look)).start()
            torch.cuda.synchronize()
            thread.join()
        result(vars(views[0].ranks[0]))
    """
    rank = run(source, tmp_path).result
    assert rank["state"] == "waiting" and rank["wait_ms"] == pytest.approx(20, rel=0.15)
    assert rank["collective"] == "all_reduce number 41 of default_pg, unfinished"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"folder": None}, TypeError, "expected a folder's path, and got None"),
        ({"folder": "s3://bucket/job"}, ValueError, "is not local"),
        ({"folder": __file__}, ValueError, "is a file; name a folder"),
        ({"every_s": 0}, ValueError, "every_s must be a number of seconds from 0.01"),
        ({"every_s": "10"}, TypeError, "not '10'"),
        ({"hang_after_s": float("nan")}, ValueError, "hang_after_s must be"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, error, words):
    with pytest.raises(error, match=f"^publish: .*{words}"):
        tp.publish(**{"folder": tmp_path} | arguments)
