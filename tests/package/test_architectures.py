"""The GPUs that a source build is for, with stand-ins for the NVIDIA driver and for nvcc."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

_DRIVER = """
#include <stdlib.h>
#include <string.h>
/* GPUS has three digits for each device, such as 086120. */
int cuInit(unsigned flags) { return *getenv("GPUS") ? 0 : 100; }
int cuDeviceGetCount(int* count) { return *count = strlen(getenv("GPUS")) / 3, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const char* digits = getenv("GPUS") + 3 * device;
  if (attribute == 75) *value = 10 * (digits[0] - '0') + digits[1] - '0';
  if (attribute == 76) *value = digits[2] - '0';
  return attribute != 75 && attribute != 76;
}
"""
_SCRIPT = f"""
cmake_minimum_required(VERSION 3.25)
include("{ROOT}/csrc/cuda_architectures.cmake")
default_cuda_architectures(${{NVCC}} chosen)
message(STATUS "${{chosen}}")
"""
NVCC_12_4 = "50 60 70 75 80 86 87 89 90"
NVCC_13 = "75 80 86 87 88 89 90 100 110 103 120 121"


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(compiler, input=_DRIVER, text=True, check=True)
    (folder / "nvcc").write_text('#!/bin/sh\nprintf "sm_%s\\n" $KNOWN\n')
    (folder / "nvcc").chmod(0o755)
    (folder / "choose.cmake").write_text(_SCRIPT)
    return folder


@pytest.mark.parametrize(
    ("gpus", "known", "expected"),
    [
        ([86], NVCC_13, "8.6+PTX"),
        ([120, 90, 90, 87], NVCC_13, "8.7;9.0;12.0+PTX"),
        ([120], NVCC_12_4, "9.0+PTX"),
        ([90, 100, 120], NVCC_12_4, "9.0+PTX"),
        ([105, 120], NVCC_13, "10.3+PTX;12.0+PTX"),
        ([61, 89], NVCC_12_4, "8.9+PTX"),
        ([61], NVCC_12_4, "7.5;8.0;9.0+PTX"),
        ([], NVCC_13, "7.5;8.0;9.0;10.0;12.0+PTX"),
    ],
)
def test_the_default_architectures(tools, gpus, known, expected):
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    command = [shutil.which("cmake", path=path), f"-DPython_EXECUTABLE={sys.executable}"]
    command += [f"-DNVCC={tools / 'nvcc'}", "-P", tools / "choose.cmake"]
    devices = "".join(f"{gpu:03}" for gpu in gpus)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tools), "GPUS": devices, "KNOWN": known}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == f"-- {expected}\n"
    assert ("compute capability 6.1" in done.stderr) == (61 in gpus)
