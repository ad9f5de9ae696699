"""What touches the whole process, or a private part of torch, has one owner."""

import re

import pytest

from helpers import TESTS

ROOT = TESTS.parent


def files_with(pattern, folder, *suffixes):
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]
    found = [path for path in paths if re.search(pattern, path.read_text())]
    return sorted(str(path.relative_to(ROOT / folder)) for path in found)


@pytest.mark.parametrize(
    "call",
    [
        r"atexit\.register",
        "register_at_fork",
        r"gc\.freeze",
        "SetAsyncExc",
        "meta_path|import_hook",
    ],
)
def test_one_python_file_touches_the_process(call):
    assert files_with(call, "python/torchpace", ".py") == ["_runtime/process.py"]


def test_one_native_file_touches_the_process():
    calls = r"pthread_atfork|std::atexit|pthread_sigmask"
    assert files_with(calls, "csrc", ".cpp", ".h") == ["process.h"]
    assert files_with("sigaction", "csrc", ".cpp", ".h") == ["publish/signals.cpp"]


def test_pythons_signal_handlers_and_the_switch_interval_are_left_alone():
    assert files_with(r"signal\.signal\(|setswitchinterval", "python/torchpace", ".py") == []


def test_private_names_of_torch_are_in_the_files_that_explain_them():
    private = r"\btorch(\.\w+)*[.:]_[a-zA-Z]"
    assert files_with(private, "python/torchpace", ".py") == [
        "_runtime/autograd_compat.py",
        "_runtime/torch_compat.py",
    ]
