"""Time, peak memory and memory bandwidth."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from pyops.bench.case import Call

_ROUNDS, _CALLS_PER_TURN = 3, 2
# Larger than any cache.
_BUFFER_BYTES = 512 << 20


@contextlib.contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Timing(NamedTuple):
    seconds: float
    #: With CUDA events: how long the host spent in the call, which a busy GPU can hide.
    host_seconds: float | None = None


def by_host_clock(call: Call, device: torch.device) -> Timing:
    start = time.perf_counter()
    call()  # Freeing the result counts too.
    synchronize(device)
    return Timing(time.perf_counter() - start)


@functools.cache
def _cache_flusher(device: torch.device) -> torch.Tensor:
    return torch.zeros(_BUFFER_BYTES // 4, device=device)


def _by_events(call: Call, device: torch.device) -> Timing:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # Reading leaves the cache clean. After a write, the call would pay for evicting dirty lines.
    _cache_flusher(device).sum()
    start.record()
    host = by_host_clock(call, torch.device("cpu"))
    end.record()
    end.synchronize()
    return Timing(start.elapsed_time(end) / 1e3, host.seconds)


def times(
    calls: Mapping[str, Call], device: torch.device, seconds: float, *, latency: bool = False
) -> dict[str, list[Timing]]:
    """Times each of `calls` repeatedly, for about `seconds`. They must be warmed up already.

    They take turns, so that a change in the machine's load affects all equally. A GPU is timed by
    events from a cold cache, or with `latency` by the host's clock.
    """
    clock = _by_events if device.type == "cuda" and not latency else by_host_clock
    timings: dict[str, list[Timing]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            # During the others' turns, a virtual machine can give the memory that this one freed
            # back to its host. The first call then pays for it, and may take three times as long.
            call()
            synchronize(device)
            turn_end = time.perf_counter() + seconds / _ROUNDS
            timings[name] += [clock(call, device) for _ in range(_CALLS_PER_TURN)]
            while time.perf_counter() < turn_end:
                timings[name].append(clock(call, device))
    return timings


def with_peak_bytes(call: Call, device: torch.device) -> tuple[Any, int]:
    """The result, and the peak bytes that `call` allocates through torch."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(), torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise it logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def steady_peak_bytes(call: Call, device: torch.device) -> int:
    """The peak bytes that `call` adds when it is repeated, so filling a cache does not count."""
    # The first call is profiled too, since the profiler sees a block freed only if it saw it
    # allocated. Otherwise a cache that each call refills would seem to grow.
    with_peak_bytes(call, device)
    return with_peak_bytes(call, device)[1]


def bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in the best of some large copies."""
    source = torch.rand(_BUFFER_BYTES // 8, device=device)
    target = source.clone()
    timings = times({"copy": lambda: target.copy_(source)}, device, 0.2)["copy"]
    return _BUFFER_BYTES / min(timing.seconds for timing in timings)
