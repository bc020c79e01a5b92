import json
import sys

from tools.gpu_check import Step, check, plan


def python(name, script, limit=30):
    return Step(name, [sys.executable, "-c", script], limit)


def test_it_carries_on_past_a_failure_and_a_hang(tmp_path):
    stages = [
        [python("fails", "raise SystemExit('why')")],
        [
            python("hangs", "import time; time.sleep(99)", 0.5),
            Step("absent", [], 1, None, "no tool"),
        ],
        [python("works", "print('done')")],
    ]
    assert not check(stages, tmp_path, has_gpu=True)
    steps = json.loads((tmp_path / "gpu-check.json").read_text())["steps"]
    statuses = ["failed with status 1", "failed: out of time", "skipped: no tool", "passed"]
    assert [step["status"] for step in steps] == statuses
    assert {"why", "done"} <= set((tmp_path / "gpu-check.log").read_text().split())


def test_a_rehearsal_is_not_a_pass(tmp_path):
    stages = [[python("works", "")]]
    assert [check(stages, tmp_path, has_gpu) for has_gpu in (True, False)] == [True, False]


def test_the_limits_fit_in_eight_minutes(tmp_path):
    stages = plan(tmp_path, has_gpu=True)
    assert sum(max(step.limit_seconds for step in stage) for stage in stages) < 480
