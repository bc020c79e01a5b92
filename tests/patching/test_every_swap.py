"""What holds for every swap, present and future. Each needs an example in `examples/`."""

import collections
import contextlib
import copy
import functools
import inspect
import pickle
import sys
from unittest import mock

import pytest
import torch

import pyops
from pyops.patching import checks, inputs, libraries
from pyops.patching.parts import find_parts
from tests.helpers import Recorder
from tests.patching.examples import all_examples, built


@pytest.fixture(params=all_examples(), ids=lambda example: example.name)
def example(request):
    return request.param


def fresh(example):
    return copy.deepcopy(built(example))


def patched(example):
    model = fresh(example)
    report = pyops.patch(model, **example.options)
    assert report.changed, report
    assert not report.skipped, report
    return model


@functools.cache
def expected(example):
    return example.use(fresh(example))


def run(example, model):
    """Checks that `model` gives the stock one's results, and counts its calls of each operator."""
    with Recorder("pyops") as recorder:
        results = example.use(model)
    tolerance = example.tolerance
    torch.testing.assert_close(results, expected(example), rtol=tolerance, atol=tolerance)
    names = [operator.name().removeprefix("pyops::") for operator, _ in recorder.calls]
    return dict(collections.Counter(names))


def swapped_parts(model):
    parts = [part.value for part in find_parts("patch", model)]
    return [part for part in parts if hasattr(type(part), "_pyops_swaps")]


@functools.cache
def relied_on(example):
    """The functions and classes that the example's swaps declare, each once."""
    bindings = [
        binding
        for part in swapped_parts(patched(example))
        for swap in part._pyops_swaps
        for binding in checks.check(swap, type(part).__bases__[0])
    ]
    return [binding for binding in dict.fromkeys(bindings) if callable(binding.value)]


@pytest.mark.parametrize("library", libraries.LIBRARIES)
def test_each_swap_has_an_example(library):
    pytest.importorskip(library)
    examples = [example for example in all_examples() if example.library == library]
    parts = [part for example in examples for part in swapped_parts(patched(example))]
    for declared in libraries.declared_swaps(library):
        assert any(
            libraries.swap_for(declared, base) in part._pyops_swaps
            for part in parts
            for base in type(part).__mro__[1:]
            if libraries.library_of(base.__module__) == library
        ), declared


def test_swaps_that_share_a_method_only_replace_calls(example):
    for part in swapped_parts(patched(example)):
        methods = [swap.method for swap in part._pyops_swaps]
        for swap in part._pyops_swaps:
            assert methods.count(swap.method) == 1 or not (swap.run or swap.convert)


def test_the_kernels_run_and_the_results_are_the_stock_ones(example):
    assert run(example, patched(example)) == example.kernels


def functions_called(example, model):
    """By place in the source, the names of the library's functions that `use` calls."""
    called, folder = {}, f"/{example.library}/"

    def record(frame, event, argument):
        code = frame.f_code
        if event == "call" and folder in code.co_filename and "<" not in code.co_qualname:
            called[code.co_filename, code.co_firstlineno] = code.co_qualname

    sys.setprofile(record)
    try:
        example.use(model)
    finally:
        sys.setprofile(None)
    return called


def test_all_that_is_bypassed_is_declared(example):
    expected(example)  # A first call may import and cache.
    stock, ours = [functions_called(example, model) for model in (fresh(example), patched(example))]
    functions = [inspect.unwrap(binding.value) for binding in relied_on(example)]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    declared = {(code.co_filename, code.co_firstlineno) for code in codes}
    undeclared = {name for place, name in stock.items() if place not in ours.keys() | declared}
    assert not {name for name in undeclared if not name.startswith(example.harmless)}


@contextlib.contextmanager
def wrapped_by_the_user(binding):
    """Yields a list that grows with each call."""
    calls, stock = [], binding.value
    if inspect.isclass(stock):

        class Counted(stock):
            def __init__(self, *args, **kwargs):
                calls.append(None)
                super().__init__(*args, **kwargs)

        counted = Counted
    else:

        @functools.wraps(stock)
        def counted(*args, **kwargs):
            calls.append(None)
            return stock(*args, **kwargs)

        if isinstance(inspect.getattr_static(binding.owner, binding.name), staticmethod):
            counted = staticmethod(counted)
    with mock.patch.object(binding.owner, binding.name, counted):
        yield calls


def test_a_name_replaced_after_patching_is_honoured(example):
    for binding in relied_on(example):
        counts = []
        for model in fresh(example), patched(example):
            with wrapped_by_the_user(binding) as calls:
                example.use(model)
            counts.append(len(calls))
        assert counts[1] == counts[0], binding


def test_a_name_replaced_before_patching_is_reported(example):
    model = fresh(example)
    for binding in relied_on(example):
        with wrapped_by_the_user(binding):
            report = pyops.patch(model, **example.options)
        assert any(binding.name in entry.reason for entry in report.skipped), (binding, report)


def test_a_name_that_a_release_has_dropped_is_reported(example, monkeypatch):
    model = fresh(example)
    for binding in relied_on(example):
        if inspect.ismodule(binding.owner):
            with monkeypatch.context() as later_release:
                later_release.delattr(binding.owner, binding.name)
                report = pyops.patch(model, **example.options)
            assert f"does not recognise {libraries.release(example.library)}" in str(report)


def test_tensors_that_no_kernel_reads_go_to_the_library(example, monkeypatch):
    model = patched(example)
    monkeypatch.setattr(inputs, "lacks_kernels", lambda tensor: True)
    needs_kernels = all(
        swap.needs_kernels for part in swapped_parts(model) for swap in part._pyops_swaps
    )
    falls_back = needs_kernels and example.takes_tensors
    assert run(example, model) == ({} if falls_back else example.kernels)


def test_copies_and_pickles(example):
    model = patched(example)
    assert run(example, copy.deepcopy(model)) == example.kernels
    stored = pickle.dumps(model)
    if all(swap.is_pickled for part in swapped_parts(model) for swap in part._pyops_swaps):
        assert run(example, pickle.loads(stored)) == example.kernels
    else:
        assert b"pyops" not in stored


def test_unpatching_beneath_a_wrappers_class(example):
    class Wrapper:
        """`fully_shard` mixes its own class into a module's in this way."""

    model = patched(example)
    # Python cannot mix a class into a pipeline's, whose first base is abstract.
    parts = [part for part in swapped_parts(model) if "Pipeline" not in type(part).__name__]
    for part in parts:
        names = {"__module__": type(part).__module__}
        part.__class__ = type(f"Wrapped{type(part).__name__}", (Wrapper, type(part)), names)
    assert run(example, model) == example.kernels
    pyops.unpatch(model)
    assert run(example, model) == {}
    assert all(isinstance(part, Wrapper) for part in parts)


def test_accelerates_hooks_before_and_after_patching(example):
    hooks = pytest.importorskip("accelerate.hooks")
    model = patched(example)
    for part in swapped_parts(model):
        if isinstance(part, torch.nn.Module):
            hooks.add_hook_to_module(part, hooks.ModelHook())
    pyops.unpatch(model)
    assert run(example, model) == {}
    pyops.patch(model, **example.options)
    assert run(example, model) == example.kernels
