"""What setup.py asks pip for, when pip hides the user's packages from the build."""

import subprocess
import venv
from pathlib import Path

import packaging
import pytest

from tests.helpers import ROOT

_PRINT_REQUIREMENTS = """
import runpy, sys, types
sys.path[:] = [folder for folder in sys.path if "user-environment" not in folder]
setuptools = types.SimpleNamespace(
    Extension=lambda *names, **options: None,
    setup=lambda **options: print(*options["setup_requires"]),
)
sys.modules["setuptools"] = setuptools
sys.modules["setuptools.command.build_ext"] = types.SimpleNamespace(build_ext=object)
runpy.run_path("setup.py")
"""


@pytest.mark.parametrize(
    ("version", "has_headers", "is_used"),
    [
        ("2.13.0+cu128", True, True),
        ("2.13.0", False, False),
        ("2.9.1", True, False),
        ("3.0.0", True, False),
        (None, False, False),
    ],
)
def test_torch_is_downloaded_only_if_the_installed_one_will_not_do(
    tmp_path, version, has_headers, is_used
):
    environment = tmp_path / "user-environment"
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    if version:
        (packages / "torch-0.dist-info").mkdir()
        (packages / "torch-0.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    if has_headers:
        (packages / "torch/include").mkdir(parents=True)
    (tmp_path / "packaging").symlink_to(Path(packaging.__file__).parent)
    printed = subprocess.check_output(
        [environment / "bin/python", "-c", _PRINT_REQUIREMENTS],
        cwd=ROOT,
        env={"PYTHONPATH": str(tmp_path)},
        text=True,
    )
    assert printed.startswith("torch") != is_used
