import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import backends
from tests.network import NO_NETWORK

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PYOPS_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=backends.DEFAULT + backends.SANITIZED,
        help="run only the tests that take a backend, and only on this one",
    )


def pytest_configure():
    """Torch 2.16 has no TorchScript. A library that needs it to import counts as not installed."""
    if hasattr(torch.jit, "script"):
        return
    for module in "monai", "detectron2.modeling":
        try:
            import_module(module)
        except ImportError:
            pass
        except AttributeError as error:
            if error.obj is not torch.jit:
                raise
            library = module.partition(".")[0]
            for name in [name for name in sys.modules if name.startswith(f"{library}.")]:
                del sys.modules[name]
            sys.modules[library] = None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend") or backends.DEFAULT
        if only := metafunc.definition.get_closest_marker("backends"):
            names = [name for name in names if name in only.args]
        metafunc.parametrize("backend", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("backend"):
        items[:] = [
            item
            for item in items
            if hasattr(item, "callspec") and item.callspec.params.get("backend") in chosen
        ]


def pytest_terminal_summary(terminalreporter):
    skips = [(skip.nodeid, skip.longrepr[2]) for skip in terminalreporter.stats.get("skipped", [])]
    unreached = [(test, reason) for test, reason in skips if NO_NETWORK in reason]
    if unreached:
        terminalreporter.section("skipped for want of a network", yellow=True, bold=True)
        for test, reason in unreached:
            terminalreporter.line(f"NOT RUN: {test}: {reason.partition(NO_NETWORK)[2].strip()}")


@pytest.fixture
def backend(request):
    with backends.Backend(request.param).active() as active:
        yield active


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    if "PYOPS_DATA" not in os.environ:
        pytest.skip("needs real data: set PYOPS_DATA as docs/development.md describes")
    return Path(os.environ["PYOPS_DATA"])
