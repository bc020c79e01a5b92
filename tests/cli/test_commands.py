import getpass
import json
import socket

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from pyops import __version__
from pyops._libraries import INSTRUCTION_SET
from pyops.bench import cases, measure
from pyops.bench.case import Case, Workload
from pyops.cli import app
from tests.helpers import run_python


def pyops(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def bench(folder, *arguments):
    return pyops("bench", "--device=cpu", "--seconds=0", "--output", folder, *arguments)


def test_info():
    assert f"{INSTRUCTION_SET} (of " in run_python("-m", "pyops", "info")
    assert json.loads(pyops("info", "--json").stdout)["versions"]["torch"] == torch.__version__


def test_version():
    done = pyops("--version")
    assert (done.exit_code, done.stdout) == (0, f"pyops {__version__}\n")


def test_bench_prints_saves_and_keeps_earlier_runs(tmp_path):
    (tmp_path / "bench-cpu-1.json").write_text("earlier")
    done = bench(tmp_path, "--only=roi_align/one_box", "--only=one_mask")
    assert done.exit_code == 0, done.output
    assert done.stdout.count("\ntorchvision ") == 3
    assert "3/3 paste_masks/one_mask" in done.stderr
    assert (tmp_path / "bench-cpu-1.json").read_text() == "earlier"
    saved = json.loads((tmp_path / "bench-cpu-2.json").read_text())
    assert [case["contenders"]["torchvision"]["agrees"] for case in saved["cases"]] == [True] * 3
    with Image.open(tmp_path / "bench-cpu-2.png") as chart:
        assert len(chart.getcolors(2**16)) > 10


def test_bench_fails_if_results_disagree(tmp_path, monkeypatch):
    workload = Workload(lambda: torch.ones(1), {"peer": lambda: torch.zeros(1)})
    monkeypatch.setattr(cases, "OPS", [Case("rigged", "", lambda _: workload)])
    done = bench(tmp_path, "--only=rigged")
    assert done.exit_code == 1
    assert "peer DISAGREES" in done.stdout


def test_a_failure_is_saved_without_private_names_and_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "bandwidth", lambda _: 1e9)
    monkeypatch.setattr(socket, "gethostname", lambda: "lab-box7.example.org")
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")

    def fail(*_):
        raise RuntimeError("no room for JDoe on lab-box7 in '/home/Jane Q Doe/my secret'\nat jdoe")

    workload = Workload(lambda: torch.ones(1), {"peer": fail})
    rigged = [Case("rigged/ours", "", fail), Case("rigged/peer", "", lambda _: workload)]
    monkeypatch.setattr(cases, "OPS", rigged)
    done = bench(tmp_path, "--only=rigged")
    assert done.exit_code == 1
    assert "FAILED rigged/ours" in done.stdout
    assert "my secret" in done.stderr
    text = (tmp_path / "bench-cpu-1.json").read_text()
    saved, reason = json.loads(text), "RuntimeError: no room for [name] on [name] in [path]"
    assert saved["planned"] == ["rigged/ours", "rigged/peer"]
    assert saved["errors"] == {"rigged/ours": reason}
    assert saved["cases"][0]["contenders"]["peer"]["detail"] == f"could not run: {reason}"
    assert "/" not in text.replace("rigged/", "")

    assert bench(tmp_path, "--only=rigged/ours").exit_code == 1
    assert json.loads((tmp_path / "bench-cpu-2.json").read_text())["errors"] == saved["errors"]


def test_a_case_whose_library_is_missing_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "bandwidth", lambda _: 1e9)
    monkeypatch.setattr(cases, "OPS", [Case("rigged", "", lambda _: __import__("absent_library"))])
    line = "Left out rigged: it needs absent_library, which is not installed"
    alone = bench(tmp_path, "--only=rigged")
    assert (alone.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert line in alone.stderr
    cases.OPS.append(Case("rigged2", "", lambda _: Workload(lambda: torch.ones(1), {})))
    among_others = bench(tmp_path, "--only=rigged")
    assert among_others.exit_code == 0
    assert line in among_others.stdout


def test_an_interrupted_bench_keeps_the_finished_cases(tmp_path, monkeypatch):
    def interrupt(device):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        cases, "OPS", [*cases.select(["one_mask"]), Case("one_mask2", "", interrupt)]
    )
    assert bench(tmp_path, "--only=one_mask").exit_code != 0
    assert len(json.loads((tmp_path / "bench-cpu-1.json").read_text())["cases"]) == 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--only=[bold]x", "no case's name contains '[bold]x'"),
        ("--device=tpu", "--device must be one of"),
        ("--image=[red]:smile:.jpg", "[red]:smile:.jpg could not be read"),
        ("--weights=absent.pth", "absent.pth could not be read"),
        (f"--output={__file__}", "File exists"),
    ],
)
def test_a_wrong_option_gets_one_line_before_any_work(argument, message, tmp_path):
    done = bench(tmp_path, argument)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
