"""What holds for every metric. The oracle is always a lone metric that is fed by `update`."""

import copy
import functools
import importlib
import io
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from pyops import metrics
from pyops.metrics._base import BaseMetric
from tests.helpers import on_two_ranks
from tests.metrics.samples import SAMPLES

pytest.importorskip("hotcoco")
pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method of metric")


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0, equal_nan=True)


def fed(metric, *batches):
    for batch in batches:
        metric.update(*batch)
    return metric


@pytest.fixture(params=SAMPLES)
def sample(request):
    return SAMPLES[request.param]


@pytest.fixture
def make(sample, tmp_path):
    """A new metric that has seen the batches of these seeds."""
    return lambda *seeds, **kwargs: fed(sample.make(tmp_path, **kwargs), *map(sample.batch, seeds))


def test_every_metric_has_a_sample():
    """Also one that `pyops.metrics` does not export, or that does not derive from the base."""
    modules = pkgutil.walk_packages(metrics.__path__, "pyops.metrics.")
    classes = {
        value
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, type) and Metric in value.__mro__
    } - {Metric, BaseMetric}
    assert {metric.__name__ for metric in classes} == set(SAMPLES)
    assert all(issubclass(metric, BaseMetric) for metric in classes)


def test_the_samples_batches_tell_results_apart(make):
    for seeds in [1], [0, 1]:
        with pytest.raises(AssertionError):
            assert_equal(make(0).compute(), make(*seeds).compute())


@pytest.mark.parametrize("options", [{}, {"dist_sync_on_step": True}, {"compute_with_cache": True}])
def test_forward_scores_its_batch_and_adds_it(sample, make, options):
    metric = make(**options)
    for seed in range(3):
        assert_equal(metric(*sample.batch(seed)), make(seed).compute())
        assert_equal(metric.compute(), make(*range(seed + 1)).compute())
    assert metric.update_count == 3


@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_refused_batch_changes_nothing(sample, make, method):
    metric = make(0)
    with pytest.raises(ValueError, match=r"\w"):
        getattr(metric, method)(*sample.refused_batch)
    assert_equal(fed(metric, sample.batch(1)).compute(), make(0, 1).compute())


def test_reset_forgets_everything(sample, make):
    metric = make(0)
    before = metric.compute()
    metric(*sample.batch(1))
    metric.reset()
    assert_equal(metric.compute(), make().compute())
    assert_equal(fed(metric, sample.batch(2)).compute(), make(2).compute())
    assert_equal(before, make(0).compute())


def together(**members):
    """What a collection of these would return if each had been fed by itself."""
    return MetricCollection(members, compute_groups=False).compute()


@pytest.mark.parametrize("compute_groups", [True, [["a", "b"]]])
def test_a_compute_group_counts_each_batch_once(sample, make, compute_groups):
    collection = MetricCollection({"a": make(), "b": make()}, compute_groups=compute_groups)
    for _ in range(2):
        collection.update(*sample.batch(0))
        assert list(collection.compute_groups.values()) == [["a", "b"]]
        assert_equal(collection(*sample.batch(1)), together(a=make(1), b=make(1)))
        assert_equal(collection.compute(), together(a=make(0, 1), b=make(0, 1)))
        collection.update(*sample.batch(2))
        assert_equal(collection["b"].compute(), make(0, 1, 2).compute())
        collection(*sample.batch(3))
        assert_equal(collection.compute(), together(a=make(*range(4)), b=make(*range(4))))
        collection.reset()


def test_other_options_with_an_equal_state_are_not_grouped(sample, tmp_path):
    def members(*batches):
        return {
            "a": fed(sample.make(tmp_path), *batches),
            "b": fed(sample.make_other(tmp_path), *batches),
        }

    tied = members(sample.tied_batch).values()
    assert_equal(*[[getattr(metric, key) for key in sample.saved_keys] for metric in tied])
    batches = sample.tied_batch, sample.batch(0), sample.batch(1)
    assert_equal(
        fed(MetricCollection(members()), *batches).compute(), together(**members(*batches))
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.to("cpu", torch.float16),
        lambda model: model.half(),
        lambda model: model.float(),
        lambda model: model.type(torch.float16),
        lambda model: model.to_empty(device="cpu"),
        lambda model: model.share_memory(),
    ],
)
def test_a_cast_of_the_holding_model_changes_nothing(sample, make, convert):
    metric = convert(nn.ModuleList([nn.Linear(1, 1), make(0)]))[1]
    assert_equal(fed(metric, sample.batch(1)).compute(), make(0, 1).compute())
    metric.reset()
    assert_equal(metric(*sample.batch(2)), make(2).compute())


def test_the_state_moves_with_the_holding_model(sample, make):
    model = nn.ModuleList([make(0)]).to("meta", torch.bfloat16)
    states = torch.utils._pytree.tree_leaves(model[0].metric_state)
    assert {model[0].device.type, *[state.device.type for state in states]} == {"meta"}
    model.to_empty(device="cpu")[0].reset()
    assert_equal(fed(model[0], sample.batch(1)).compute(), make(1).compute())


def test_inference_mode_autocast_and_gradients_leave_no_trace(sample, make):
    metric = make()
    with torch.inference_mode():
        metric.reset()
        metric.update(*sample.batch(0))
    with torch.autocast("cpu"):
        metric.update(*sample.batch(1))
    metric(
        *torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()),
            sample.batch(2),
        )
    )
    assert_equal(metric.compute(), make(0, 1, 2).compute())
    assert not any(s.requires_grad for s in torch.utils._pytree.tree_leaves(metric.metric_state))


@pytest.mark.parametrize("cached", [False, True])
def test_a_state_dict_resumes_the_count(sample, make, cached):
    source, target = nn.ModuleList([make(0)]), nn.ModuleList([make(5, compute_with_cache=cached)])
    assert not source.state_dict()
    source[0].persistent(True)
    assert set(source.state_dict()) == {f"0.{key}" for key in sample.saved_keys}
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    target[0].compute()
    for _ in range(2):  # The second round shows that the first did not write to `saved`.
        target.load_state_dict(saved)
        assert_equal(target[0].compute(), make(0).compute())
        assert_equal(fed(target[0], sample.batch(1)).compute(), make(0, 1).compute())


def test_a_state_dict_saved_while_synced_resumes_the_count(sample, make):
    source, target = make(0), make()
    source.persistent(True)
    one_rank = {"dist_sync_fn": lambda state, group: [state], "distributed_available": lambda: True}
    with source.sync_context(**one_rank):
        target.load_state_dict(source.state_dict())
    assert_equal(fed(target, sample.batch(1)).compute(), make(0, 1).compute())


def test_the_first_releases_state_dicts_give_its_results(tmp_path):
    """The file has the state and result of each sample's metric after two batches, at 42577ba."""
    stored = torch.load(Path(__file__).with_name("state_dicts_1.pt"))
    assert len(stored) == 5
    for name, (state_dict, result) in stored.items():
        metric = SAMPLES[name].make(tmp_path)
        metric.load_state_dict(state_dict)
        assert_equal(metric.compute(), result)


def test_a_state_dict_of_a_cast_model_loads_at_full_precision():
    metric = metrics.DepthErrors("none")
    metric.load_state_dict({"sums": torch.ones(5).bfloat16(), "images": torch.tensor(2)})
    assert_equal(metric.compute()["rmse"], torch.tensor(0.5, dtype=torch.float64))
    with pytest.raises(RuntimeError, match=r"size mismatch for counts: the checkpoint has \[5\]"):
        metrics.MeanIoU(3).load_state_dict({"counts": torch.zeros(5, dtype=torch.int64)})


@pytest.mark.parametrize(
    "duplicate", [Metric.clone, copy.deepcopy, lambda metric: pickle.loads(pickle.dumps(metric))]
)
def test_a_copy_counts_by_itself(sample, make, duplicate):
    metric = make(0)
    twin = duplicate(metric)
    metric.update(*sample.batch(1))
    twin(*sample.batch(2))
    assert_equal([metric.compute(), twin.compute()], [make(0, 1).compute(), make(0, 2).compute()])


def _on_each_rank(folder, rank):
    results = {}
    for name, sample in SAMPLES.items():
        shared = fed(sample.make(folder), *map(sample.batch, [[0], [1, 2]][rank]))
        lone = fed(sample.make(folder), *map(sample.batch, [[0], []][rank]))
        results[name] = {"shared": shared.compute(), "lone": lone.compute()}
        if rank == 0:
            lone.update(*sample.batch(1))
        results[name]["lone again"] = lone.compute()
        results[name]["nothing"] = sample.make(folder).compute()
        results[name]["step"] = sample.make(folder)(*sample.batch(rank))
        synced = sample.make(folder, dist_sync_on_step=True)
        results[name]["synced step"] = synced(*sample.batch(rank))
        results[name]["after the synced step"] = synced.compute()

    metric = fed(metrics.MeanIoU(4), SAMPLES["MeanIoU"].batch(rank))
    results["scores"] = metric.scores().mean_iou
    if rank == 0:
        metric.counts[-1] = 1  # As a CUDA kernel leaves it after a wrong label.
    for _ in range(2):
        with pytest.raises(ValueError, match=r"got 1 pixels .* on this rank or another"):
            metric.compute()
    return results


@pytest.mark.slow
def test_two_ranks_equal_one_process(tmp_path):
    def alone(name, *seeds):
        return fed(SAMPLES[name].make(tmp_path), *map(SAMPLES[name].batch, seeds)).compute()

    expected = [
        {
            name: {
                "shared": alone(name, 0, 1, 2),
                "lone": alone(name, 0),
                "lone again": alone(name, 0, 1),
                "nothing": alone(name),
                "step": alone(name, rank),
                "synced step": alone(name, 0, 1),
                "after the synced step": alone(name, 0, 1),
            }
            for name in SAMPLES
        }
        | {"scores": alone("MeanIoU", 0, 1)}
        for rank in range(2)
    ]
    assert_equal(on_two_ranks(functools.partial(_on_each_rank, tmp_path), tmp_path), expected)
