"""`YOLO` and its relatives. They build a predictor or validator only when they need one.

The network itself is not touched, and a checkpoint holds nothing else.
"""

from typing import Any

from pyops.patching import patch
from pyops.patching.checks import LeftAlone, check
from pyops.patching.declaration import Function, Place, Swap
from pyops.patching.libraries import swaps_for
from pyops.patching.ultralytics import _masks, _nms

_RUNNERS = "predictor", "validator"
_TASKS = {"detect": "NMS", "segment": "NMS and masks", "pose": "NMS", "obb": "rotated NMS"}


def _smart_load(load: Function, self: Any, key: str) -> Any:
    kind = load(self, key)
    if key not in _RUNNERS:
        return kind

    def build(*args: Any, **kwargs: Any) -> Any:
        runner = kind(*args, **kwargs)
        patch(runner)
        return runner

    return build


def _runner_classes(model: Any) -> list[type]:
    classes = model.task_map.get(model.task, {})
    return [classes[key] for key in _RUNNERS if isinstance(classes.get(key), type)]


def _why_runners_are_left_alone(place: Place) -> str | None:
    """The report comes before any of them is built."""
    for kind in _runner_classes(place.part):
        for candidate in swaps_for(kind):
            try:
                check(candidate, kind)
            except LeftAlone as reason:
                return str(reason)
            if skipped := candidate.skip(place):
                return skipped
    return None


def _model_swap(task: str, what: str) -> Swap:
    def is_used(place: Place) -> bool:
        return place.part.task == task and any(map(swaps_for, _runner_classes(place.part)))

    return Swap(
        f"ultralytics:{task}",
        f"{what}, in predict, track and val",
        "ultralytics.engine.model.Model._smart_load",
        run=_smart_load,
        bypasses=_nms.BYPASSES + (_masks.BYPASSES if task == "segment" else ()),
        is_used=is_used,
        skip=_why_runners_are_left_alone,
        is_pickled=False,
    )


SWAPS = tuple(_model_swap(task, what) for task, what in _TASKS.items())
