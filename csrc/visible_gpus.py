"""Prints the compute capability of each visible GPU, such as 8.6, or nothing if there is none.

It asks the driver, which heeds CUDA_VISIBLE_DEVICES, and is there on a Jetson without nvidia-smi.
"""

import ctypes

# From CUdevice_attribute in cuda.h.
_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76


def capabilities() -> set[tuple[int, int]]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return set()
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return set()
    found = set()
    for index in range(count.value):
        failed = (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_ATTRIBUTE, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR_ATTRIBUTE, device)
        )
        if not failed:
            found.add((major.value, minor.value))
    return found


if __name__ == "__main__":
    for major, minor in sorted(capabilities()):
        print(f"{major}.{minor}")
