"""Builds an sdist, and from it a manylinux wheel for each Python, in dist/.

Usage: build_wheels.py [VERSION...], such as 3.12. Micromamba fetches the compilers and the Pythons
from conda-forge into build/wheels/. The kernels are compiled once, and ccache keeps them.
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from environments import PYTHONS, ROOT, WORK, conda_environment, python

PLATFORM = "manylinux_2_28_x86_64"
# Code from nvcc 12 runs on the drivers of CUDA 12 and 13. The sysroot fixes the oldest glibc.
COMPILERS = "gxx_linux-64=12", "sysroot_linux-64=2.28", "cuda-nvcc-impl", "cuda-version=12.9"
TOOLS = "auditwheel", "ccache", "patchelf"
# The newest C++ library that PLATFORM allows.
OLD_LIBSTDCXX = "libstdcxx-ng=7.5"
ARCHITECTURES = "7.5 8.0 9.0 10.0 12.0+PTX"


def linker_flags() -> str:
    """Links to an old libstdc++, and takes only what that lacks from the compiler's static one.

    With all of it static, pyops and torch would each count the exceptions that pass between them.
    """
    old = conda_environment("libstdcxx", "--no-deps", OLD_LIBSTDCXX)
    folder = WORK / "linker"
    folder.mkdir(exist_ok=True)
    (folder / "libstdc++.so").write_text(f'GROUP("{old}/lib/libstdc++.so.6" -l:libstdc++.a)\n')
    return f'-L"{folder}" -Wl,--exclude-libs,ALL'


def build_environment(toolchain: Path) -> dict[str, str]:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("The build needs torch's headers, and this Python has no torch.")
    compiler = str(toolchain / "bin/x86_64-conda-linux-gnu-g++")
    return os.environ | {
        "PATH": os.pathsep.join([str(toolchain / "bin"), os.environ["PATH"]]),
        "CXX": compiler,
        "CUDAHOSTCXX": compiler,
        "CUDACXX": str(toolchain / "bin/nvcc"),
        "LDFLAGS": linker_flags(),
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
        "CCACHE_DIR": str(WORK / "ccache"),
        "CCACHE_BASEDIR": str(WORK),
        "PYOPS_TORCH_ROOT": str(Path(torch.origin).parent),
        "PYOPS_BUILD_ISA": "all",
        "PYOPS_CUDA": "REQUIRED",
        "TORCH_CUDA_ARCH_LIST": ARCHITECTURES,
    }


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def build_wheel(version: str, sdist: Path, environment: dict[str, str]) -> None:
    """Building from the sdist shows that it is whole."""
    folder = emptied(WORK / "source")
    subprocess.run(["tar", "-xf", sdist, "-C", folder, "--strip-components=1"], check=True)
    pip_wheel = "-m", "pip", "wheel", "--verbose", "--no-deps", "-w", folder, folder
    subprocess.run([python(version), *pip_wheel], env=environment, check=True)
    (wheel,) = folder.glob("*.whl")
    # The user's torch brings its own library.
    options = f"--plat={PLATFORM}", "--only-plat", "--exclude=libtorch_cpu.so"
    repair = "auditwheel", "repair", *options, "-w", sdist.parent, wheel
    subprocess.run(repair, env=environment, check=True)


def main(*versions: str) -> None:
    if unknown := set(versions) - set(PYTHONS):
        sys.exit(f"The Pythons are {', '.join(PYTHONS)}, got {', '.join(sorted(unknown))}")
    environment = build_environment(conda_environment("toolchain", *COMPILERS, *TOOLS))
    dist = emptied(ROOT / "dist")
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--no-isolation", ROOT], check=True)
    (sdist,) = dist.glob("*.tar.gz")
    for version in versions or PYTHONS:
        build_wheel(version, sdist, environment)


if __name__ == "__main__":
    main(*sys.argv[1:])
