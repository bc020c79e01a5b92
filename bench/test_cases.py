"""The cases of `pyops bench` under pytest-benchmark, each beside its first peer: `pytest bench`."""

import pytest
import torch

from pyops.bench import cases, measure

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
RUNS = {f"{d}-{case.name}": (case, torch.device(d)) for d in DEVICES for case in cases.select()}


@pytest.fixture(scope="module", params=RUNS)
def run(request):
    case, device = RUNS[request.param]
    try:
        workload = case.workload(device)
    except ImportError as error:
        pytest.skip(str(error))
    if not workload.peers:
        pytest.skip("no peer is installed")
    name, peer = next(iter(workload.peers.items()))
    agreement = workload.compare(workload.ours(), peer())
    return (
        request.param,
        device,
        agreement,
        {"pyops": ("pyops", workload.ours), "peer": (name, peer)},
    )


@pytest.mark.parametrize("side", ["pyops", "peer"])
def test_case(benchmark, run, side):
    benchmark.group, device, agreement, calls = run
    assert agreement.ok, agreement.detail
    benchmark.extra_info["contender"], call = calls[side]
    benchmark(lambda: (call(), measure.synchronize(device)))
