"""Mmpose's own NumPy codecs, without the rest of the package, which needs mmcv."""

import sys
import types
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest


def codec(name):
    pytest.importorskip("cv2")
    if (spec := find_spec("mmpose")) is None:
        pytest.skip("needs mmpose: pip install --no-deps mmpose==1.3.2")
    package = sys.modules.setdefault("mmpose_codecs", types.ModuleType("mmpose_codecs"))
    package.__path__ = [str(Path(spec.origin).parent / "codecs/utils")]
    return import_module(f"mmpose_codecs.{name}")
