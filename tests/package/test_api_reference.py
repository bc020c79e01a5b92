"""Every public name is in the API reference, with a docstring that matches its signature."""

import inspect
import re
from importlib import import_module
from pkgutil import resolve_name

import pytest

from tests.helpers import ROOT

# `pyops.cupy` is left out: its functions are made from those of `pyops`, docstrings included.
SUBMODULES = "metrics", "models", "ms_deform_attn", "nn", "patching", "reference"
MODULES = ["pyops", *[f"pyops.{name}" for name in SUBMODULES]]
PUBLIC = [f"{module}:{name}" for module in MODULES for name in import_module(module).__all__]
PUBLIC.remove("pyops:nn")

# Methods that torch or torchmetrics calls, and documents.
HOOKS = {"extra_repr", "sync"}


def own_docstring(value):
    """Unlike `inspect.getdoc`, it takes none from a base class."""
    assert value.__doc__, f"{value} has no docstring"
    return inspect.cleandoc(value.__doc__)


def documented_arguments(value):
    section = re.search(r"^(?:Args|Attributes):\n((?: .*\n?)+)", own_docstring(value), re.MULTILINE)
    return re.findall(r"^    \*{0,2}(\w+): ", section[1], re.MULTILINE) if section else []


def assert_documents(value, signature):
    """Its docstring lists all the arguments in order, or else links to an op that has them."""
    first_line_of_result = own_docstring(value).partition("Returns:\n")[2].partition("\n")[0]
    assert ":" not in first_line_of_result, "the site would show the text before it as a type"
    parameters = {name: one for name, one in signature.parameters.items() if name != "self"}
    if documented := documented_arguments(value):
        assert documented == list(parameters), value
        return
    linked = re.findall(r"\[`(pyops\.[\w.]+)`\]\[\]", own_docstring(value))
    known = {name for path in linked for name in documented_arguments(resolve_name(path))}
    named = {name for name, one in parameters.items() if one.kind != one.VAR_KEYWORD}
    assert named <= known, value


def test_reference_has_every_public_name():
    text = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.md"))
    paths = set(re.findall(r"^::: (\S+)", text, re.MULTILINE)) - {"pyops.cupy"}
    listed = [resolve_name(path) for path in paths]
    assert [path for path in PUBLIC if resolve_name(path) not in listed] == []


@pytest.mark.parametrize("path", PUBLIC)
def test_docstring_matches_signature(path):
    value = resolve_name(path)
    members = vars(value) if inspect.isclass(value) else {}
    inherits_constructor = inspect.isclass(value) and not members.keys() & {"__init__", "__new__"}
    if inherits_constructor and not documented_arguments(value):
        assert own_docstring(value)
    else:
        assert_documents(value, inspect.signature(value))
    for name, member in members.items():
        if name.startswith("_") or name in HOOKS:
            continue
        if isinstance(member, property):
            assert own_docstring(member)
        elif inspect.isroutine(member) and callable(member):
            assert_documents(member, inspect.signature(member))
