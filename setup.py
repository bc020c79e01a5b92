"""Drives CMakeLists.txt. The package's metadata is in pyproject.toml."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
# Torch supplies only headers to the build. The libraries use its stable ABI, and run under any
# later release too.
TORCH = Requirement("torch>=2.11,<2.17")
_DESCRIBE_TORCH = """
from importlib.metadata import distribution
print(distribution("torch").version, distribution("torch").locate_file("torch"))
"""


def find_torch() -> Path | None:
    """The folder of an installed torch to build with, which saves downloading gigabytes of it."""
    if folder := os.environ.get("PYOPS_TORCH_ROOT"):
        return Path(folder)
    if (spec := find_spec("torch")) and spec.origin:
        return Path(spec.origin).parent
    # Pip hides the user's packages from an isolated build with PYTHONPATH, which -E ignores.
    command = [sys.executable, "-E", "-c", _DESCRIBE_TORCH]
    found = subprocess.run(command, capture_output=True, text=True).stdout
    version, _, folder = found.strip().partition(" ")
    has_headers = bool(folder) and Path(folder, "include").is_dir()
    return Path(folder) if has_headers and TORCH.specifier.contains(version) else None


class CMakeBuild(build_ext):
    """Builds every library with CMake and installs them beside the Python sources."""

    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        package = (ROOT if in_place else Path(self.build_lib).resolve()) / "pyops"
        # A development build keeps its objects. Any other starts afresh, because the tools and
        # headers that the last one recorded were in a temporary environment.
        build = ROOT / "build" / sys.implementation.cache_tag if in_place else self.build_temp
        configure = [
            *([] if in_place else ["--fresh"]),
            f"-S{ROOT}",
            f"-B{build}",
            "-GNinja",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DPYOPS_TORCH_ROOT={find_torch() or ''}",
            f"-DPYOPS_CUDA={os.environ.get('PYOPS_CUDA', 'ON')}",
            f"-DPYOPS_BUILD_ISA={os.environ.get('PYOPS_BUILD_ISA', '')}",
            f"-DPYOPS_CUDA_ARCH_LIST={os.environ.get('TORCH_CUDA_ARCH_LIST', '')}",
        ]
        for stale in package.glob("libpyops_*"):
            stale.unlink()
        # The tools of an environment that is not activated are beside its interpreter.
        path = os.pathsep.join(
            [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
        )
        for step in (configure, ["--build", build], ["--install", build, "--prefix", package]):
            subprocess.run(["cmake", *map(str, step)], check=True, env={**os.environ, "PATH": path})


setup(
    ext_modules=[Extension("pyops._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if find_torch() else [str(TORCH)],
)
