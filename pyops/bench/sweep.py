"""Each case of a run against its fastest peer, and in a sweep each op's spread."""

import statistics
from dataclasses import dataclass
from typing import Any

from pyops.bench.case import OURS

#: Where the fastest peer is quicker than this, call overhead dominates, and a ratio says little.
SMALL_SECONDS = 200e-6
SUMMARY_COLUMNS = "Op", "Cases", "Lowest", "Geometric mean", "Highest"


@dataclass(frozen=True)
class Outcome:
    """One case against its fastest peer."""

    name: str
    title: str
    peer: str
    ours: float
    theirs: float
    floor: float | None

    @property
    def op(self) -> str:
        return self.name.partition("/")[0]

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def is_small(self) -> bool:
        return self.theirs < SMALL_SECONDS


def peer_ratios(case: dict[str, Any]) -> dict[str, float]:
    """Each timed peer's time over pyops', the fastest peer first."""
    ratios = {name: row["ratio"] for name, row in case["contenders"].items() if "ratio" in row}
    return dict(sorted(ratios.items(), key=lambda item: item[1]))


def outcomes(run: dict[str, Any]) -> list[Outcome]:
    """Worst first. Whole models, and cases in which no peer could be timed, have none."""
    found = []
    for case in run["cases"]:
        rows, peer = case["contenders"], next(iter(peer_ratios(case)), None)
        if peer and not case["is_model"]:
            times = rows[OURS]["seconds"], rows[peer]["seconds"]
            found.append(Outcome(case["name"], case["title"], peer, *times, case["floor_seconds"]))
    return sorted(found, key=lambda outcome: outcome.ratio)


def ratios_by_op(run: dict[str, Any]) -> dict[str, list[float]]:
    """Each op's ratios, lowest first, without the cases that call overhead dominates."""
    ratios: dict[str, list[float]] = {case["drawn"]["op"]: [] for case in run["cases"]}
    for outcome in outcomes(run):
        if not outcome.is_small:
            ratios[outcome.op].append(outcome.ratio)
    return {op: values for op, values in ratios.items() if values}


def summary(run: dict[str, Any]) -> list[tuple[str, int, float, float, float]]:
    """A row of SUMMARY_COLUMNS for each op."""
    return [
        (op, len(ratios), ratios[0], statistics.geometric_mean(ratios), ratios[-1])
        for op, ratios in ratios_by_op(run).items()
    ]
