"""The emulator catches what a GPU would refuse or get wrong."""

import os
import subprocess

import pytest

from tests.emulator.build import build


def run(*cases):
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [build("faults") / "faults", *cases]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ("barrier", "right"),
        ("warp_barrier", "right"),
        ("exchange", "right"),
        ("aligned_load", "right"),
        ("missing_barrier", "wrong"),
        ("missing_warp_barrier", "wrong"),
        ("warp_barrier_between_warps", "wrong"),
        ("block_order", "wrong"),
        ("misaligned_load", "misaligned address"),
        ("skipped_barrier", "a thread of the block never reached a barrier"),
        ("split_barrier", "threads of the block wait at different barriers"),
        ("skipped_shuffle", "a lane named in a warp's mask never reached it"),
        ("too_many_threads", "illegal launch: block size"),
        ("empty_grid", "illegal launch: empty grid"),
        ("tall_grid", "illegal launch: grid size"),
        ("deep_grid", "illegal launch: grid size"),
        ("too_much_shared_memory", "illegal launch: shared memory size"),
    ],
)
def test_verdict_and_the_next_launch_works(case, verdict):
    done = run(case, "barrier")
    assert done.stdout.splitlines() == [verdict, "right"], done.stderr


@pytest.mark.parametrize(
    ("case", "report"),
    [
        ("shared_overrun", "heap-buffer-overflow"),
        ("global_overrun", "heap-buffer-overflow"),
        ("integer_overflow", "signed integer overflow"),
    ],
)
def test_sanitizers_see_inside_kernels(case, report):
    done = run(case)
    assert done.returncode != 0
    assert report in done.stderr
