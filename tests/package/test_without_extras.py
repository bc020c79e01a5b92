"""What works after `pip install .`, with no extra."""

import os
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT, run_python

_PROGRAM = """
import pyops.metrics, pyops.models, pyops.ms_deform_attn, pyops.nn, pyops.reference
import torch
from typer.testing import CliRunner
from pyops.cli import app

assert not pyops.patch(torch.nn.Linear(1, 1)).changed
for command in "info", "--help", "bench --help", "train --help", "predict --help", "eval --help":
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0, command
data = "--images a --labels b"
for command in "bench", f"train unet {data}", "predict sam a", f"eval a {data}":
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code != 0 and "extra" in result.output, (command, result.output)
"""


def always_installed():
    """The distributions that pyops requires, and those that they require in turn."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found = set()
    waiting = [Requirement(line) for line in project["dependencies"]]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if name not in found and (not requirement.marker or requirement.marker.evaluate()):
            found.add(name)
            waiting += map(Requirement, metadata.requires(name) or ())
    return found


def test_the_modules_and_commands_need_no_extra(tmp_path):
    for distribution in map(metadata.distribution, always_installed()):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (tmp_path / name).exists():
                (tmp_path / name).symlink_to(distribution.locate_file(name))
    # With -S, Python sees no packages but those links.
    run_python("-S", "-c", _PROGRAM, env={**os.environ, "PYTHONPATH": str(tmp_path)})
