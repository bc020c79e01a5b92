"""Torch's private names are in one file, and the ops work without them."""

import ast
from pathlib import Path

import pyops
from tests.helpers import run_python

PACKAGE = Path(pyops.__file__).parent


def _is_private(dotted):
    first, *rest = dotted.split(".")
    return first == "torch" and any(
        part.startswith("_") and not part.endswith("__") for part in rest
    )


def _torch_names(tree):
    """Every name that a module imports or reaches by attribute, with its imports resolved."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            yield f"{imported.get(first, first)}.{rest}"


def test_only_one_file_uses_private_names():
    found = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(map(_is_private, _torch_names(ast.parse(path.read_text()))))
    }
    assert found == {"ops/_torch.py"}


WITHOUT_A_NAME = """
import sys, pytest, torch

hidden = torch._C._any_requires_grad
del torch._C._any_requires_grad
import pyops
torch._C._any_requires_grad = hidden  # Torch itself would have the new name.

assert not pyops.ops._torch.HAS_INTERNALS
sys.exit(pytest.main(sys.argv[1:]))
"""
# `torch.library` cannot differentiate an operator inside `torch.func`, and raises there.
PUBLICLY_SERVED = (
    "test_gradcheck",
    "test_backward_twice",
    "test_the_same_bits_without_a_gradient",
    "test_inference_mode_and_meta_tensors",
    "test_symbolic_trace",
    "test_a_traced_backward_pass",
    "test_nested_and_empty_vmap",
    "test_without_torch_func",
)


def test_ops_work_when_a_private_name_is_gone():
    files = "tests/ops/test_rules.py", "tests/ops/test_transforms.py"
    options = "-qx", "-p", "no:cacheprovider", "--backend=cpu", "-k", " or ".join(PUBLICLY_SERVED)
    run_python("-c", WITHOUT_A_NAME, *files, *options)
