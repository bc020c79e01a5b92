"""Saved runs: opening them, holding them against the targets, and the docs' tables."""

import json
from pathlib import Path

import pytest
import torch
from rich.console import Console

from bench import tables, targets
from pyops.bench import cases, measure, results, table
from pyops.patching.libraries import LIBRARIES
from tests.bench.test_sweep import record

FORMAT_1 = sorted((Path(__file__).parent / "format_1").glob("*.json"))


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items() if key != "format")
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize("path", FORMAT_1, ids=lambda path: path.stem)
def test_format_1_opens_whole(path):
    run = results.load(path)
    assert run["format"] == results.FORMAT
    assert holds(run, json.loads(path.read_text()))
    console = Console(record=True, width=200)
    console.print(table.render(run))
    assert run["cases"][0]["name"] in console.export_text()


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', '{"format": 99, "cases": []}'])
def test_another_file_is_named(content, tmp_path):
    (tmp_path / "mine.json").write_text(content)
    with pytest.raises(ValueError, match=r"mine\.json is not a"):
        results.load(tmp_path / "mine.json")


def test_a_gpu_run_records_its_settings(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A GPU")
    monkeypatch.setattr(measure, "bandwidth", lambda _: 1e12)
    run = json.loads(json.dumps(results.start(torch.device("cuda"), ["nms"], 0.3)))
    assert (run["device_name"], run["planned"]) == ("A GPU", ["nms"])
    assert run["settings"] == {"seconds": 0.3, "tf32_convolutions": True, "tf32_products": False}


def test_a_case_meets_its_target_by_ratio_floor_or_allowance():
    run = record((2000, 4000), (1000, 1500), (2000, 3000), (30, 10), (60, 10))
    met = {verdict.case: verdict.met for verdict in targets.verdicts(run)}
    assert met == {"op/0": True, "op/1": True, "op/2": False, "op/3": True, "op/4": False}


def test_targets_name_real_cases():
    names = {name for further in targets.FURTHER.values() for name in further}
    assert names - {case.name for case in cases.select()} == set()


def test_the_tables_name_real_cases_and_leave_no_op_out():
    known = cases.select()
    whole_models = {case.name for case in known if case.is_model}
    whole_models -= {case.name for case in cases.post_processing.CASES}
    assert {name for rows in tables.FAMILIES.values() for *_, name in rows} <= whole_models
    assert {library.lower() for library in tables.FAMILIES} == set(LIBRARIES)
    shown = sorted(op for names in tables.OP_TABLES.values() for op in names)
    assert shown == sorted({case.name.partition("/")[0] for case in known if not case.is_model})


def test_the_docs_tables_are_those_of_the_published_runs():
    stale = [page.name for page, text in tables.current_pages().items() if text != page.read_text()]
    assert stale == [], "run `make tables`"


@pytest.mark.parametrize("path", [tables.CASES, tables.SWEEP], ids=lambda path: path.stem)
def test_the_published_runs_were_fair(path):
    run = results.load(path)
    rows = [row for case in run["cases"] for row in case["contenders"].values()]
    assert run["torch_huge_pages"]
    assert results.all_agree(run)
    assert min(row["calls"] for row in rows if "seconds" in row) >= 5
