import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT
from tools import gpu_check
from tools.gpu_check import Outcome, Stage, Step, check, plan, time_limit


def python(name, script):
    return Step(name, [sys.executable, "-c", script])


def test_it_carries_on_past_a_failure_and_a_hang(tmp_path):
    hangs, absent = (
        python("hangs", "import time; time.sleep(99)"),
        Step("absent", [], None, "no tool"),
    )
    stages = [
        Stage([python("fails", "raise SystemExit('why')")]),
        Stage([hangs, absent]),
        Stage([python("works", "print('done')")], reserve=0.95),
    ]
    assert not check(stages, tmp_path, has_gpu=True, seconds=60)
    steps = json.loads((tmp_path / "gpu-check.json").read_text())["steps"]
    statuses = ["failed with status 1", "failed: out of time", "skipped: no tool", "passed"]
    assert [step["status"] for step in steps] == statuses
    assert {"why", "done"} <= set((tmp_path / "gpu-check.log").read_text().split())


def test_steps_can_be_interrupted_even_in_a_background_job(tmp_path):
    script = "import signal; assert signal.getsignal(signal.SIGINT) != signal.SIG_IGN"
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        assert check([Stage([python("saves", script)])], tmp_path, has_gpu=True, seconds=60)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_rehearsal_is_not_a_pass(tmp_path):
    stages = [Stage([python("works", "")])]
    assert [check(stages, tmp_path, has_gpu, 60) for has_gpu in (True, False)] == [True, False]


def seconds_given(folder, monkeypatch, cores, needed):
    """The time that each stage of the real plan gets, and the whole run's, on a stopped clock."""
    now, given = 0, {}

    def run(step, deadline):
        nonlocal now
        if step.name in needed:
            given[step.name] = deadline - now
            now = min(now + needed[step.name], deadline + gpu_check._GRACE_SECONDS)
        return Outcome(step.name, "passed", 0, "")

    with monkeypatch.context() as patch:
        patch.setattr(gpu_check, "run", run)
        patch.setattr(time, "monotonic", lambda: now)
        check(plan(folder, True, cores), folder, True, time_limit(cores))
    return given, now


STAGES = "build", "info", "op tests", "benchmark"


def test_steps_that_hang_all_get_a_turn_within_nine_minutes(tmp_path, monkeypatch):
    given, total = seconds_given(tmp_path, monkeypatch, 16, dict.fromkeys(STAGES, 9999))
    assert total < 540
    assert min(given.values()) > 10


def test_a_quick_step_leaves_its_time_to_the_next(tmp_path, monkeypatch):
    given, _ = seconds_given(tmp_path, monkeypatch, 16, dict.fromkeys(STAGES, 20))
    assert given["op tests"] > 300
    assert given["benchmark"] > 450


def test_two_cores_get_time_for_a_slow_build(tmp_path, monkeypatch):
    assert seconds_given(tmp_path, monkeypatch, 2, {"build": 0})[0]["build"] > 1200


@pytest.mark.parametrize("has_xdist", [True, False])
def test_xdist_is_used_only_where_it_is_installed(tmp_path, monkeypatch, has_xdist):
    monkeypatch.setattr(gpu_check, "find_spec", lambda name: has_xdist or None)
    steps = {step.name: step for stage in plan(tmp_path, True, 16) for step in stage.steps}
    assert ("-n4" in steps["op tests"].command) == has_xdist
    assert steps["build"].environment == {"PYOPS_BUILD_ISA": "native"}


def test_a_broken_gpu_fails_only_the_test_that_broke_it(tmp_path):
    pytest.importorskip("xdist")
    (tmp_path / "test_gpu.py").write_text("""
import sys
from unittest.mock import Mock

def test_breaks_it():
    cuda = sys.modules["torch.cuda"] = Mock()
    cuda.synchronize.side_effect = RuntimeError("an illegal memory access")
    cuda.synchronize()

def test_comes_next():
    assert "torch.cuda" not in sys.modules
""")
    command = [sys.executable, "-m", "pytest", "-rA", "-p", "xdist.plugin", *gpu_check._workers(1)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "RuntimeError: an illegal memory access" in done.stdout
    assert "PASSED test_gpu.py::test_comes_next" in done.stdout
