"""Runs that the release at commit 42577ba made give the scores that it gave.

They were trained on the sets of `generated`. To keep the archive small, each large weight tensor
was frozen as a strided view of one short list. The others were rounded to float16 before scoring.
"""

import json
import tarfile
from pathlib import Path

import pytest

from tests.models import generated

pytest.importorskip("hotcoco")
pytest.importorskip("sklearn")

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "scores.json").read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(STORED / "runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_has_the_same_scores(name, runs, tmp_path):
    run, expected = runs / name, EXPECTED[name]
    data = getattr(generated, expected["data"])(tmp_path)
    if not name.startswith("finished"):
        recipe = json.loads((run / "recipe.json").read_text())
        recipe["source"] |= {"images": str(data[1]), "labels": str(data[3])}
        (run / "recipe.json").write_text(json.dumps(recipe))
        generated.succeeding("train", "--resume", run, "--device=cpu")
    found = generated.scores(run, data)
    for key in "scores", "baseline_scores":
        same_names = {score: found[key][score] for score in expected[key]}
        assert same_names == pytest.approx(expected[key], rel=2e-3, abs=2e-3)
