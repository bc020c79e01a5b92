"""A run's record as a table for the terminal."""

from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pyops.bench.case import FASTEST, FLOOR


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    while value >= 999.5 and len(units) > 1:
        value, units = value / step, units[1:]
    return f"{value:.3g} {units[0]}"


def _time(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def _memory(size: int | None) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB")) if size else "-"


def _ratio(value: float, against: str) -> str:
    if against == FLOOR:
        return f"{value:.0%}"
    return f"{value:.3g}x" if value < 100 else f"{value:.0f}x"


def _target(case: dict[str, Any], name: str) -> Text:
    ratios = {peer: row["ratio"] for peer, row in case["contenders"].items() if "ratio" in row}
    names = {name, FASTEST} if name == min(ratios, key=ratios.__getitem__, default="") else {name}
    return Text(", ").join(
        Text(
            f"{_ratio(target['wanted'], name)} {'met' if target['met'] else 'MISSED'}",
            style="green" if target["met"] else "red",
        )
        for target in case["targets"]
        if target["against"] in names
    )


def _case(case: dict[str, Any], header: bool) -> list[RenderableType]:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=header, pad_edge=False)
    table.add_column("", width=16)
    for name, width in [("median", 8), ("ratio", 6), ("peak memory", 11)]:
        table.add_column(name, justify="right", width=width)
    table.add_column("target", width=24)
    notes = []
    for name, row in case["contenders"].items():
        if "seconds" in row:
            ratio = _ratio(row["ratio"], name) if "ratio" in row else ""
            cells = name, _time(row["seconds"]), ratio, _memory(row["peak_bytes"])
            table.add_row(*cells, _target(case, name))
        if row.get("agrees") is False:
            notes.append(Text(f"{name} DISAGREES: {row['detail']}", style="red"))
        elif "detail" in row and (case["is_model"] or not row["agrees"]):
            notes.append(Text(f"{name}: {row['detail']}"))
    if floor := case["floor_seconds"]:
        share = _ratio(floor / next(iter(case["contenders"].values()))["seconds"], FLOOR)
        table.add_row(FLOOR, _time(floor), share, "", _target(case, FLOOR), style="dim")
    return [Text.assemble("\n", (case["name"], "bold"), f": {case['title']}"), table, *notes]


def render(run: dict[str, Any]) -> Group:
    versions = ", ".join(" ".join(item) for item in run["machine"]["versions"].items())
    targets = [target["met"] for case in run["cases"] for target in case["targets"]]
    return Group(
        Text(f"{run['device_name']}, {run['bytes_per_second'] / 1e9:.0f} GB/s\n{versions}"),
        Text("A ratio is that row's time over pyops'. Only results that agree are timed."),
        *[part for index, case in enumerate(run["cases"]) for part in _case(case, index == 0)],
        Text(f"\n{sum(targets)} of {len(targets)} targets met."),
    )
