"""A run's record as a table for the terminal."""

from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pyops.bench import sweep
from pyops.bench.case import OURS

_WORST_SHOWN = 20
_FLOOR = "memory floor"


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    while value >= 999.5 and len(units) > 1:
        value, units = value / step, units[1:]
    return f"{value:.3g} {units[0]}"


def time_text(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def memory_text(size: int | None) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB")) if size else "-"


def ratio_text(value: float) -> str:
    return f"{value:.3g}x" if value < 100 else f"{value:.0f}x"


def _table(*columns: str, **options: Any) -> Table:
    appearance: dict[str, Any] = {"show_edge": False, "pad_edge": False, "title_justify": "left"}
    return Table(*columns, box=box.SIMPLE_HEAD, **appearance, **options)


def _case(case: dict[str, Any], header: bool, on_gpu: bool) -> list[RenderableType]:
    table = _table(show_header=header)
    table.add_column("", width=28)
    for name, width in [("median", 8), ("ratio", 7), ("peak memory", 11)]:
        table.add_column(name, justify="right", width=width)
    if on_gpu:
        table.add_column("on the host", justify="right", width=11)
    for name, row in case["contenders"].items():
        if "seconds" not in row:
            continue
        ratio = ratio_text(row["ratio"]) if "ratio" in row else ""
        cells = [name, time_text(row["seconds"]), ratio, memory_text(row["peak_bytes"])]
        if "host_seconds" in row:
            cells.append(time_text(row["host_seconds"]))
        table.add_row(*cells, style="red" if row.get("ratio", 1) < 1 else "")
    if floor := case["floor_seconds"]:
        share = floor / case["contenders"][OURS]["seconds"]
        table.add_row(_FLOOR, time_text(floor), f"{share:.0%}", style="dim")
    heading = Text.assemble("\n", (case["name"], "bold"), f": {case['title']}")
    return [heading, table, *_notes(case)]


def _notes(case: dict[str, Any], prefix: str = "") -> list[Text]:
    notes = []
    for name, row in case["contenders"].items():
        if row.get("agrees") is False:
            notes.append(Text(f"{prefix}{name} DISAGREES: {row['detail']}", style="red"))
        elif "detail" in row and (case["is_model"] or not row["agrees"]):
            notes.append(Text(f"{prefix}{name}: {row['detail']}"))
    return notes


def _cases(run: dict[str, Any]) -> list[RenderableType]:
    parts: list[RenderableType] = [
        Text("A ratio is that row's time over pyops': under 1x, pyops is slower."),
        Text("Only results that agree are timed."),
    ]
    for index, case in enumerate(run["cases"]):
        parts += _case(case, header=index == 0, on_gpu=run["device"] != "cpu")
    return parts


def _outcomes(title: str, outcomes: list[sweep.Outcome]) -> list[RenderableType]:
    table = _table("ratio", "pyops", "peer", "case", title=title)
    for outcome in outcomes[:_WORST_SHOWN]:
        case = Text.assemble((outcome.name, "bold"), f" against {outcome.peer}: {outcome.title}")
        cells = ratio_text(outcome.ratio), time_text(outcome.ours), time_text(outcome.theirs), case
        table.add_row(*cells, style="red" if outcome.ratio < 1 else "")
    return ["", table] if outcomes else []


def _sweep(run: dict[str, Any]) -> list[RenderableType]:
    outcomes = sweep.outcomes(run)
    large = [outcome for outcome in outcomes if not outcome.is_small]
    small = [outcome for outcome in outcomes if outcome.is_small]
    ops = _table(*sweep.SUMMARY_COLUMNS)
    for op, count, *ratios in sweep.summary(run):
        ops.add_row(op, str(count), *map(ratio_text, ratios))
    seeds = ", ".join(map(str, run["seeds"]))
    small_rule = f"where the peer takes under {time_text(sweep.SMALL_SECONDS)}"
    faster_large = sum(outcome.ratio > 1 for outcome in large)
    faster_small = sum(outcome.ratio > 1 for outcome in small)
    return [
        Text(f"Seeds {seeds}. A ratio is the fastest agreeing peer's time over pyops'."),
        *_outcomes("The worst", large),
        *_outcomes(f"Slower, {small_rule}", [outcome for outcome in small if outcome.ratio < 1]),
        "",
        ops,
        *[note for case in run["cases"] for note in _notes(case, f"{case['name']}: ")],
        "",
        Text(f"pyops is faster in {faster_large} of these {len(large)} cases,"),
        Text(f"and in {faster_small} of {len(small)} more {small_rule}."),
    ]


def missing_cases(run: dict[str, Any]) -> list[Text]:
    """A line for each reason for which cases have no figures."""
    lines = []
    for field, verb, style in ("left_out", "Left out", ""), ("errors", "FAILED", "red"):
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in run[field].items():
            names_by_reason.setdefault(reason, []).append(name)
        for reason, names in names_by_reason.items():
            lines.append(Text(f"{verb} {', '.join(names)}: {reason}", style=style))
    return lines


def render(run: dict[str, Any]) -> Group:
    versions = ", ".join(" ".join(item) for item in run["machine"]["versions"].items())
    heading = Text(f"{run['device_name']}, {run['bytes_per_second'] / 1e9:.0f} GB/s\n{versions}")
    if run["device"] == "cpu" and run["torch_huge_pages"] is False:
        heading.append(
            "\nOnly pyops had huge pages, which flatters it. "
            "Start Python with THP_MEM_ALLOC_ENABLE=1.",
            style="red",
        )
    return Group(heading, *(_sweep(run) if "seeds" in run else _cases(run)), *missing_cases(run))
