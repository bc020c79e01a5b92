"""Running cases into the record that is saved as JSON. docs/benchmarks.md lists its fields."""

import dataclasses
import datetime
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyops import _files
from pyops.bench import chart, measure
from pyops.bench.case import FASTEST, FLOOR, OURS, Call, Case, Lazy, Workload
from pyops.info import describe

FORMAT = 1
Record = dict[str, Any]
# A whole model gains little beside its noise, so it is timed this many times longer.
_MODEL_PATIENCE = 5
# In a sweep on a CPU, a peer whose checked run takes this many seconds is timed by that run.
_LONG = 1.0


def start(device: torch.device) -> Record:
    """A run with no cases yet."""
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
        "bytes_per_second": measure.bandwidth(device),
        "cases": [],
    }


def _first_run(call: Call, device: torch.device, with_memory: bool) -> tuple[Any, Record]:
    if isinstance(call, Lazy):
        call()
    if with_memory:
        result, peak = measure.with_peak_bytes(call, device)
        return result, {"peak_bytes": peak or None}
    result, seconds = measure.timed(call, device)
    return result, {"peak_bytes": None, "first_seconds": seconds}


def _check(workload: Workload, device: torch.device, peer_memory: bool) -> dict[str, Record]:
    """Warms everything up, notes its peak memory, and compares each peer's result with ours."""
    rows: dict[str, Record] = {}
    ours, rows[OURS] = _first_run(workload.ours, device, True)
    for name, call in workload.peers.items():
        try:
            theirs, rows[name] = _first_run(call, device, peer_memory)
        except Exception as error:  # Such as torch.compile without a compiler.
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            rows[name] = {"agrees": None, "detail": f"could not run: {reason}"}
        else:
            agreement = workload.compare(ours, theirs)
            rows[name] |= {"agrees": agreement.ok, "detail": agreement.detail}
            del theirs
    return rows


def _measure(case: Case, device: torch.device, seconds: float) -> tuple[Record, int | None]:
    """Each contender's row, and the bytes that the job moves."""
    torch.compiler.reset()  # Or the cases together would reach the limit on recompiling.
    workload = case.workload(device)
    rows = _check(workload, device, peer_memory=not case.drawn)
    calls = {OURS: workload.ours}
    calls |= {name: call for name, call in workload.peers.items() if rows[name]["agrees"]}
    first = {name: rows[name].pop("first_seconds", 0) for name in rows}
    long = {name: [first[name]] for name in calls if first[name] > _LONG and device.type == "cpu"}
    calls = {name: call for name, call in calls.items() if name not in long}
    for call in calls.values():
        if isinstance(call, Lazy):
            call()  # Another's first run can make torch.compile start again.
    seconds *= _MODEL_PATIENCE if case.is_model else 1
    latency = bool(case.slack or case.drawn)
    for name, samples in (measure.times(calls, device, seconds, latency=latency) | long).items():
        rows[name]["seconds"] = statistics.median(samples)
        rows[name]["seconds_20_80"] = np.percentile(samples, [20, 80]).tolist()
        rows[name]["calls"] = len(samples)
        if name != OURS:
            rows[name]["ratio"] = rows[name]["seconds"] / rows[OURS]["seconds"]
    return rows, None if case.slack else workload.bytes_moved


def _targets(case: Case, device: torch.device, record: Record) -> list[Record]:
    ours = record["contenders"][OURS]["seconds"]
    seconds = {name: row["seconds"] for name, row in record["contenders"].items() if "ratio" in row}
    if seconds:
        seconds[FASTEST] = min(seconds.values())
    if record["floor_seconds"]:
        seconds[FLOOR] = record["floor_seconds"]
    wanted = case.cuda if device.type == "cuda" else case.cpu
    return [
        {
            "against": name,
            "wanted": ratio,
            "ratio": seconds[name] / ours,
            "met": seconds[name] >= ratio * (ours - (case.slack or 0)),
        }
        for name, ratio in wanted.items()
        if name in seconds
    ]


def add(run: Record, case: Case, seconds: float) -> None:
    """Runs a case. Only the peers that agree with pyops are timed."""
    device = torch.device(run["device"])
    with measure.threads(1 if case.drawn and case.drawn.one_thread else None):
        rows, moved = _measure(case, device, seconds)
    record = {
        "name": case.name,
        "title": case.title,
        "contenders": rows,
        "floor_seconds": moved and moved / run["bytes_per_second"],
        "is_model": case.is_model,
        "drawn": case.drawn and dataclasses.asdict(case.drawn),
    }
    run["cases"].append({**record, "targets": _targets(case, device, record)})


def all_agree(run: Record) -> bool:
    rows = [row for case in run["cases"] for row in case["contenders"].values()]
    return all(row.get("agrees") is not False for row in rows)


def save(run: Record, folder: Path) -> tuple[Path, Path]:
    """Writes the JSON file and chart under the first number that no earlier run has."""
    kind, draw = ("sweep", chart.draw_sweep) if "seed" in run else ("bench", chart.draw)
    stems = _files.numbered(folder, f"{kind}-{torch.device(run['device']).type}")
    stem = next(stem for stem in stems if not any(folder.glob(f"{stem.name}.*")))
    record, picture = stem.with_suffix(".json"), stem.with_suffix(".png")
    with record.open("x") as file:
        print(json.dumps(run, indent=1), file=file)
    draw(run, picture)
    return record, picture
