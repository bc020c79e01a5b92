"""Drives CMakeLists.txt. The package's metadata is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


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


setup(ext_modules=[Extension("pyops._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
