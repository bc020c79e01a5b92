"""The drawn cases, and the statistics of a sweep."""

import json

import pytest
import torch
from PIL import Image

from pyops.bench import draws, sweep
from tests.cli.test_commands import bench


def titles(seed):
    return [case.title for case in draws.drawn_cases([seed], 12)]


def test_draws_follow_the_seed_and_cover_the_range():
    assert titles(0) == titles(0) != titles(1)
    pooling = " ".join(titles(3)[:12])
    wanted = "float16 bfloat16 float64 channels_last cropped transposed both module compiled"
    wanted += " ratio=-1 clustered one_thread stride=3.3 x1x x3x x17x x96x x2048x"
    assert [word for word in wanted.split() if word not in pooling] == []


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("op", draws.OPS)
def test_every_peer_of_a_drawn_case_does_the_same_job(backend, op, monkeypatch):
    monkeypatch.setattr(draws, "_SIZES", (1e-5, 1e-4))
    for case in [case for case in draws.drawn_cases([0], 6) if case.drawn.op == op]:
        with torch.compiler.set_stance("force_eager"):
            workload = case.workload(torch.device(backend.device))
            ours = workload.ours()
            agreements = [workload.compare(ours, peer()) for peer in workload.peers.values()]
        assert [agreement for agreement in agreements if not agreement.ok] == [], case.title


def record(*cases, device="cpu"):
    """From (pyops' time, the peers' times) in microseconds. The memory floor is 900."""
    return {
        "device": device,
        "cases": [
            {
                "name": f"op/{index}",
                "title": "",
                "is_model": False,
                "drawn": {"op": "op", "backward": False},
                "floor_seconds": 900e-6,
                "contenders": {
                    "pyops": {"seconds": ours * 1e-6},
                    "wrong": {"agrees": False},
                    **{f"peer {t}": {"seconds": t * 1e-6, "ratio": t / ours} for t in peers},
                },
            }
            for index, (ours, *peers) in enumerate(cases)
        ],
    }


def test_statistics_take_the_fastest_peer_and_leave_small_cases_out():
    run = record((100, 800, 3000), (1000, 500), (30, 10), (60, 10), (5,))
    assert [outcome.name for outcome in sweep.outcomes(run)] == ["op/3", "op/2", "op/1", "op/0"]
    assert sweep.ratios_by_op(run) == {"op": pytest.approx([0.5, 8])}
    assert sweep.summary(run) == [("op", 2, *map(pytest.approx, (0.5, 2, 8)))]


def test_pooling_keeps_each_seeds_cases():
    pooled = draws.drawn_cases([0, 1], 12)
    for seed in 0, 1:
        assert [case.title for case in pooled if case.drawn.seed == seed] == titles(seed)
    assert len({case.name for case in pooled}) == len(pooled)


def test_the_command_with_a_users_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(draws, "_SIZES", (0.01,))
    Image.new("P", (9, 7), 3).save(tmp_path / "MAP.PNG")
    options = "--sweep", "--draws=1", "--only=confusion", "--labels", tmp_path
    with torch.compiler.set_stance("force_eager"):
        done = bench(tmp_path / "out", *options)
    assert done.exit_code == 0, done.output
    assert "Seeds 0, 1, 2, 3, 4." in done.stdout
    saved = json.loads((tmp_path / "out/sweep-cpu-1.json").read_text())
    names = [case["name"] for case in saved["cases"]]
    assert names == [f"confusion_matrix/{seed}.00" for seed in range(5)]
    assert (tmp_path / "out/sweep-cpu-1.png").exists()
    assert "is not a folder" in bench(tmp_path, "--sweep", "--labels=absent").stderr
