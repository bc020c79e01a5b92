"""Builds, tests, sanitizes and benchmarks on this machine's GPU, without a network.

Usage: gpu_check.py RESULTS [SECONDS]. The steps share one time limit, and each runs even if an
earlier one fails. It leaves gpu-check.log, gpu-check.json, and the benchmark's JSON file and chart.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

ROOT = Path(__file__).resolve().parents[1]
_TAIL_LINES = 25
# The time limit on a machine with at least this many cores. One with fewer gets more.
_LIMIT_SECONDS, _CORES = 520, 16
# The time that an interrupted step gets to save its results.
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    environment: dict[str, str] | None = None
    #: Why it cannot run on this machine, or None if it can.
    skip_reason: str | None = None


@dataclass(frozen=True)
class Stage:
    """Steps that run together."""

    steps: list[Step]
    #: The share of the time limit that earlier stages must leave for it.
    reserve: float = 0


@dataclass(frozen=True)
class Outcome:
    step: str
    status: str
    seconds: float
    output: str


def run(step: Step, deadline: float) -> Outcome:
    if step.skip_reason:
        return Outcome(step.name, f"skipped: {step.skip_reason}", 0, "")
    start = time.monotonic()
    with TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(step.environment or {})},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            code = process.wait(deadline - start)
            status = f"failed with status {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # The benchmark then saves what it has.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status = "failed: out of time"
        output.seek(0)
        return Outcome(step.name, status, round(time.monotonic() - start, 1), output.read())


def time_limit(cores: int) -> float:
    return _LIMIT_SECONDS * max(1, _CORES / cores)


def _workers(count: int) -> list[str]:
    """Pytest's options for sharing tests among processes, where xdist is installed."""
    if find_spec("xdist") is None:
        return []
    return [f"-n{count}", "--dist=worksteal", "-p", "tests.fresh_workers"]


def plan(results: Path, has_gpu: bool, cores: int) -> list[Stage]:
    python = [sys.executable]
    backend = "cuda" if has_gpu else "cpu"
    tests = [*python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    tests += ["-p", "no:benchmark", "--show-capture=no", f"--backend={backend}"]
    # Many processes share the cores, so idle threads must not spin.
    shared_cores = {"OMP_WAIT_POLICY": "passive", "OMP_NUM_THREADS": str(max(2, cores // 4))}
    no_sanitizer = None if shutil.which("compute-sanitizer") else "compute-sanitizer is not on PATH"
    sanitized = [
        Step(
            tool,
            [
                *("compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", "--print-limit=20"),
                *("--kernel-name", "kns=pyops", *tests, "-m", "tiny", "tests/ops"),
            ],
            # Torch's pool would hide an access just past a tensor's end.
            {**shared_cores, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            no_sanitizer if has_gpu else "no GPU",
        )
        for tool in ("memcheck", "racecheck", "synccheck")
    ]
    bench = [*python, "-m", "pyops", "bench", f"--device={backend}", f"--output={results}"]
    build = [*python, "setup.py", "build_ext", "--inplace"]
    op_tests = [*tests, *_workers(4 if cores >= 8 else 2), "tests/ops"]
    other_tests = [*tests, *_workers(2 if cores >= 8 else 1), "--ignore=tests/ops"]
    testing = [
        Step("op tests", op_tests, shared_cores),
        Step("other tests", other_tests, shared_cores),
        *sanitized,
    ]
    return [
        Stage([Step("build", build, {"PYOPS_BUILD_ISA": "native"})]),
        Stage([Step("info", [*python, "-m", "pyops", "info"])], reserve=0.04),
        Stage(testing, reserve=0.3),
        Stage([Step("benchmark", [*bench, "--seconds=0.3"])], reserve=0.3),
    ]


def check(stages: list[Stage], results: Path, has_gpu: bool, seconds: float) -> bool:
    """Runs the stages, saving after each. Returns whether every step passed, on a GPU.

    A stage may take all that is left of `seconds`, less the reserves of those after it.
    """
    # A shell's background jobs ignore interrupts, and the steps must not inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    end = time.monotonic() + seconds
    outcomes: list[Outcome] = []
    for index, stage in enumerate(stages):
        deadline = end - seconds * sum(later.reserve for later in stages[index + 1 :])
        with ThreadPoolExecutor(len(stage.steps)) as pool:
            outcomes += pool.map(partial(run, deadline=deadline), stage.steps)
        log = [f"==== {o.step}: {o.status}, {o.seconds} s\n{o.output}" for o in outcomes]
        (results / "gpu-check.log").write_text("\n".join(log))
        steps = [{**asdict(o), "output": o.output.splitlines()[-_TAIL_LINES:]} for o in outcomes]
        summary = {"format": 1, "on_gpu": has_gpu, "steps": steps}
        (results / "gpu-check.json").write_text(json.dumps(summary, indent=1))
        for outcome in outcomes[-len(stage.steps) :]:
            if outcome.status.startswith("failed"):
                print(*outcome.output.splitlines()[-_TAIL_LINES:], sep="\n")
    for outcome in outcomes:
        print(f"{outcome.step:<12} {outcome.seconds:6.1f} s  {outcome.status}")
    if not has_gpu:
        print("Torch sees no GPU: this was a rehearsal on the CPU, and shows nothing about CUDA.")
    return has_gpu and all(outcome.status == "passed" for outcome in outcomes)


def main(folder: str, limit: str | None = None) -> None:
    start = time.monotonic()
    import torch

    results = Path(folder).resolve()
    results.mkdir(parents=True, exist_ok=True)
    has_gpu, cores = torch.cuda.is_available(), len(os.sched_getaffinity(0))
    stages = plan(results, has_gpu, cores)
    seconds = (float(limit) if limit else time_limit(cores)) - (time.monotonic() - start)
    sys.exit(0 if check(stages, results, has_gpu, seconds) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
