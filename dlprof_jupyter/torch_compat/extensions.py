"""What C++ code must agree on with this build of torch."""

from pathlib import Path

import torch

TORCH_FOLDER = Path(torch.__file__).parent


def build_identity() -> tuple[object, ...]:
    """Builds of one version from different makers differ in the size of their library."""
    sizes = [one.stat().st_size for one in (TORCH_FOLDER / "lib").glob("libtorch_cpu.*")]
    return str(torch.__version__), torch.version.git_version, sizes


def compiler_flags() -> list[str]:
    return ["-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]


def header_flags() -> list[str]:
    """conda-forge keeps the headers outside torch's folder. Asking imports setuptools."""
    from torch.utils.cpp_extension import include_paths

    return [f"-I{folder}" for folder in include_paths()]
