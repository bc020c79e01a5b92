"""Running cases into the record that is saved as JSON. docs/benchmarks.md lists its fields."""

import dataclasses
import datetime
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyops.bench import allocator, chart, measure, privacy
from pyops.bench.case import OURS, Call, Case, Lazy, Workload
from pyops.info import describe
from pyops.io import writing

FORMAT = 2
Record = dict[str, Any]
# A whole model's speedup is small compared with the noise, so it is timed this many times longer.
_MODEL_TIME_FACTOR = 5
# A sweep reports only the fastest peer. So it skips a peer whose checked run took both over
# _SLOW_SECONDS and over _SLOW_FACTOR times as long as the quickest peer's.
_SLOW_SECONDS, _SLOW_FACTOR = 0.25, 3


def _settings(device: torch.device) -> Record:
    """The settings of torch's that change the speed or the rounding of the peers on a GPU."""
    if device.type != "cuda":
        return {}
    return {
        "tf32_convolutions": torch.backends.cudnn.allow_tf32,
        "tf32_products": torch.backends.cuda.matmul.allow_tf32,
    }


def start(device: torch.device, names: Sequence[str], seconds: float) -> Record:
    """A run that is to time the cases of these `names`, each contender for `seconds`."""
    machine = describe()
    return {
        "format": FORMAT,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "device": str(device),
        "device_name": (
            torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{machine['processor']}, {machine['threads']} threads"
        ),
        "machine": machine,
        "torch_huge_pages": allocator.torch_has_huge_pages(),
        "bytes_per_second": measure.bandwidth(device),
        "settings": {"seconds": seconds, **_settings(device)},
        "planned": list(names),
        "left_out": {},
        "errors": {},
        "cases": [],
    }


def _checked_run(call: Call, device: torch.device) -> tuple[Any, float]:
    """The call's result, and roughly how many seconds it took."""
    if isinstance(call, Lazy):
        call()
    start = time.perf_counter()
    result = call()
    measure.synchronize(device)
    return result, time.perf_counter() - start


def _check(workload: Workload, device: torch.device) -> tuple[dict[str, Record], dict[str, float]]:
    """Warms everything up, and compares each peer's result with ours.

    Returns the start of each row, and the seconds that each agreeing peer took.
    """
    rows: dict[str, Record] = {OURS: {"peak_bytes": None}}
    agreeing: dict[str, float] = {}
    ours, _ = _checked_run(workload.ours, device)
    for name, call in workload.peers.items():
        try:
            theirs, seconds = _checked_run(call, device)
        except Exception as error:  # Such as torch.compile without a compiler.
            rows[name] = {"agrees": None, "detail": f"could not run: {privacy.summary(error)}"}
            continue
        agreement = workload.compare(ours, theirs)
        del theirs
        rows[name] = {"peak_bytes": None, "agrees": agreement.ok, "detail": agreement.detail}
        if agreement.ok:
            agreeing[name] = seconds
    return rows, agreeing


def _statistics(timings: list[measure.Timing]) -> Record:
    seconds = [timing.seconds for timing in timings]
    fields = {
        "seconds": statistics.median(seconds),
        "seconds_20_80": np.percentile(seconds, [20, 80]).tolist(),
        "calls": len(seconds),
    }
    if on_host := [t.host_seconds for t in timings if t.host_seconds is not None]:
        fields["host_seconds"] = statistics.median(on_host)
    return fields


def _measure(case: Case, device: torch.device, seconds: float) -> tuple[Record, int | None]:
    """Each contender's row, and the bytes that the job moves."""
    torch.compiler.reset()  # Otherwise the cases together would reach the recompile limit.
    workload = case.workload(device)
    rows, agreeing = _check(workload, device)
    if case.drawn and agreeing:
        limit = max(_SLOW_SECONDS, _SLOW_FACTOR * min(agreeing.values()))
        agreeing = {name: took for name, took in agreeing.items() if took <= limit}
    calls = {OURS: workload.ours} | {name: workload.peers[name] for name in agreeing}
    for name in [OURS] if case.drawn else calls:
        rows[name]["peak_bytes"] = measure.steady_peak_bytes(calls[name], device) or None
    seconds *= _MODEL_TIME_FACTOR if case.is_model else 1
    latency = case.is_small or case.drawn is not None
    for name, timings in measure.times(calls, device, seconds, latency=latency).items():
        rows[name] |= _statistics(timings)
        if name != OURS:
            rows[name]["ratio"] = rows[name]["seconds"] / rows[OURS]["seconds"]
    return rows, None if case.is_small else workload.bytes_moved


def _why_missing(error: ImportError) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"it needs {error.name}, which is not installed"
    return f"a library could not be imported: {privacy.summary(error)}"


def add(run: Record, case: Case, seconds: float) -> None:
    """Runs a case. Only the peers that agree with pyops are timed.

    A case that lacks a library goes into the run's "left_out". One that fails goes into its
    "errors", and the error is raised again.
    """
    device = torch.device(run["device"])
    try:
        with measure.threads(1 if case.drawn and case.drawn.one_thread else None):
            rows, bytes_moved = _measure(case, device, seconds)
    except ImportError as error:
        run["left_out"][case.name] = _why_missing(error)
        return
    except Exception as error:
        run["errors"][case.name] = privacy.summary(error)
        raise
    record = {
        "name": case.name,
        "title": case.title,
        "contenders": rows,
        "floor_seconds": bytes_moved and bytes_moved / run["bytes_per_second"],
        "is_model": case.is_model,
        "drawn": case.drawn and dataclasses.asdict(case.drawn),
    }
    run["cases"].append(record)


def all_agree(run: Record) -> bool:
    rows = [row for case in run["cases"] for row in case["contenders"].values()]
    return all(row.get("agrees") is not False for row in rows)


def save(run: Record, folder: Path) -> list[Path]:
    """Writes the JSON file, and a chart of any figures, under a number that no earlier run has."""
    kind, draw = ("sweep", chart.draw_sweep) if "seeds" in run else ("bench", chart.draw)
    stems = writing.numbered(folder, f"{kind}-{torch.device(run['device']).type}")
    stem = next(stem for stem in stems if not any(folder.glob(f"{stem.name}.*")))
    record, picture = stem.with_suffix(".json"), stem.with_suffix(".png")
    with record.open("x") as file:
        print(json.dumps(run, indent=1), file=file)
    if not run["cases"]:
        return [record]
    draw(run, picture)
    return [record, picture]


def load(path: Path) -> Record:
    """A saved run of any format, in the current one. No field is dropped."""
    try:
        run = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a JSON file: {error}") from None
    version = run.get("format") if isinstance(run, dict) and "cases" in run else None
    if version not in range(1, FORMAT + 1):
        raise ValueError(f"{path} is not a benchmark run of format 1 to {FORMAT}")
    if version == 1:
        run |= {"format": 2, "torch_huge_pages": None}
        if "seed" in run:
            run["seeds"] = [run["seed"]]
            for case in run["cases"]:
                case["drawn"]["seed"] = run["seed"]
    names = [case["name"] for case in run["cases"]]
    return {"settings": {}, "planned": names, "left_out": {}, "errors": {}} | run
