"""Builds, tests, sanitizes and benchmarks on this machine's GPU, without a network.

Usage: gpu_check.py RESULTS. Every step runs even if an earlier one fails, within a time limit of
its own. It leaves gpu-check.log, gpu-check.json, and the benchmark's JSON file and chart.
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
from pathlib import Path
from tempfile import TemporaryFile

ROOT = Path(__file__).resolve().parents[1]
_TAIL_LINES = 25


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    limit_seconds: float
    environment: dict[str, str] | None = None
    #: Why it cannot run here.
    obstacle: str | None = None


@dataclass(frozen=True)
class Outcome:
    step: str
    status: str
    seconds: float
    output: str


def run(step: Step) -> Outcome:
    if step.obstacle:
        return Outcome(step.name, f"skipped: {step.obstacle}", 0, "")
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
            code = process.wait(step.limit_seconds)
            status = f"failed with status {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # The benchmark then saves what it has.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status = "failed: out of time"
        output.seek(0)
        return Outcome(step.name, status, round(time.monotonic() - start, 1), output.read())


def plan(results: Path, has_gpu: bool) -> list[list[Step]]:
    """Stages, each of steps that run together. With a GPU their limits add up to 465 seconds."""
    python = [sys.executable]
    backend = "cuda" if has_gpu else "cpu"
    tests = [*python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    tests += ["--show-capture=no", f"--backend={backend}"]
    no_sanitizer = None if shutil.which("compute-sanitizer") else "compute-sanitizer is not on PATH"
    sanitized = [
        Step(
            tool,
            [
                *("compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", "--print-limit=20"),
                *("--kernel-name", "kns=pyops", *tests, "-m", "tiny", "tests/ops"),
            ],
            170,
            # Torch's pool would hide an access just past a tensor's end.
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            no_sanitizer if has_gpu else "no GPU",
        )
        for tool in ("memcheck", "racecheck", "synccheck")
    ]
    bench = [*python, "-m", "pyops", "bench", f"--device={backend}", f"--output={results}"]
    patience = 1 if has_gpu else 5
    return [
        [Step("build", [*python, "setup.py", "build_ext", "--inplace"], 110 * patience)],
        [Step("info", [*python, "-m", "pyops", "info"], 20 * patience)],
        [
            Step("op tests", [*tests, "tests/ops"], 170 * patience),
            Step("other tests", [*tests, "--ignore=tests/ops"], 170 * patience),
            *sanitized,
        ],
        [Step("benchmark", [*bench, "--seconds=0.3"], 165 * patience)],
    ]


def check(stages: list[list[Step]], results: Path, has_gpu: bool) -> bool:
    """Runs the stages, saving after each. Returns whether every step passed, on a GPU."""
    outcomes: list[Outcome] = []
    for stage in stages:
        with ThreadPoolExecutor(len(stage)) as pool:
            outcomes += pool.map(run, stage)
        log = [f"==== {o.step}: {o.status}, {o.seconds} s\n{o.output}" for o in outcomes]
        (results / "gpu-check.log").write_text("\n".join(log))
        steps = [{**asdict(o), "output": o.output.splitlines()[-_TAIL_LINES:]} for o in outcomes]
        summary = {"format": 1, "on_gpu": has_gpu, "steps": steps}
        (results / "gpu-check.json").write_text(json.dumps(summary, indent=1))
        for outcome in outcomes[-len(stage) :]:
            if outcome.status.startswith("failed"):
                print(*outcome.output.splitlines()[-_TAIL_LINES:], sep="\n")
    for outcome in outcomes:
        print(f"{outcome.step:<12} {outcome.seconds:6.1f} s  {outcome.status}")
    if not has_gpu:
        print("Torch sees no GPU: this was a rehearsal on the CPU, and shows nothing about CUDA.")
    return has_gpu and all(outcome.status == "passed" for outcome in outcomes)


def main() -> None:
    import torch

    results = Path(sys.argv[1]).resolve()
    results.mkdir(parents=True, exist_ok=True)
    has_gpu = torch.cuda.is_available()
    sys.exit(0 if check(plan(results, has_gpu), results, has_gpu) else 1)


if __name__ == "__main__":
    main()
