"""setuptools' build backend, asking for torch and the CUDA headers only where they are missing."""

from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

import locate

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    missing = []
    if locate.torch_folder() is None:
        missing.append("torch>=2.10")
    if locate.cuda_include_folders() is None:
        # Unpinned, so that they can agree with whatever a fresh torch pins.
        missing += ["nvidia-cuda-runtime>=13", "nvidia-cuda-crt>=13", "nvidia-nvtx>=13"]
    return missing


get_requires_for_build_editable = get_requires_for_build_wheel
