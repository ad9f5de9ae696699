from importlib import resources

import pytest

from helpers import python


def test_importing_the_package_does_not_import_torch():
    done = python("-c", "import sys, torchpace; print('torch' in sys.modules)")
    assert done.stdout == "False\n"


def test_a_torch_that_is_too_old_gets_one_line(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.9.1+cu128'")
    done = python("-c", "import torchpace; torchpace.gpu_timer", cwd=tmp_path, code=1)
    assert done.stderr.splitlines()[-1] == (
        "ImportError: torchpace needs torch 2.10 or later, and found 2.9.1+cu128: upgrade torch"
    )


@pytest.mark.parametrize(
    ("pretend", "reason"),
    [
        ("torch.version.hip = '6.4'", "does not time ROCm devices"),
        (
            "torch.version.cuda = None\n"
            "torch.accelerator.current_accelerator = lambda: torch.device('mps')",
            "does not time mps devices",
        ),
    ],
)
def test_another_accelerator_gets_host_times_and_the_reason(pretend, reason):
    source = f"import torch, torchpace as tp; {pretend}\n"
    source += "with tp.gpu_timer('x'): pass\nprint(tp.report())"
    assert f"host times only: torchpace {reason}" in python("-c", source).stdout


def test_types_ship_with_the_package():
    names = {file.name for file in resources.files("torchpace").iterdir()}
    native = {name.split(".")[0] for name in names if name.endswith(".so")}
    assert native and {"py.typed", *(f"{name}.pyi" for name in native)} <= names
