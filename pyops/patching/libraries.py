"""The libraries that `patch` knows, and the swaps for their classes."""

import functools
import pkgutil
import re
import sys
from dataclasses import dataclass
from importlib import import_module

from pyops.patching.declaration import Finder, Swap, full_name


@dataclass(frozen=True)
class Library:
    #: The first and last releases that the swaps were tested with.
    oldest: str
    newest: str
    families: tuple[str, ...]


# By the name that it is imported by. Its swaps are in this package's file or folder of that name,
# which is imported only once a model is found to hold one of its classes.
LIBRARIES = {
    "torchvision": Library(
        "0.26",
        "0.29",
        (
            "Faster, Mask and Keypoint R-CNN",
            "RetinaNet",
            "FCOS",
            "SSD",
            "FCN",
            "DeepLabV3",
            "LR-ASPP",
            "RoI pooling modules",
        ),
    ),
    "transformers": Library(
        "5.4",
        "5.27",
        (
            "Deformable DETR, Grounding DINO, RT-DETR, D-FINE, Mask2Former, OneFormer and the "
            "other models with deformable attention",
            "SegFormer, UperNet, DPT, BEiT and the other semantic segmenters",
            "the image processors of those, ViTPose, SAM and SAM 2",
            "the image processors of Mask2Former, MaskFormer, OneFormer, EoMT and DETR",
            "the image-segmentation and mask-generation pipelines",
        ),
    ),
    "detectron2": Library("0.6", "0.6", ("GeneralizedRCNN", "PanopticFPN", "RoI pooling modules")),
    "segmentation_models_pytorch": Library(
        "0.6", "0.6", ("DiceLoss", "JaccardLoss", "TverskyLoss", "FocalLoss")
    ),
    "monai": Library("1.6", "1.6", ("DiceLoss", "DiceCELoss")),
    "ultralytics": Library("8.4", "8.4", ("YOLO for detection, segmentation, pose and OBB",)),
}


def library_of(module_name: str) -> str:
    return module_name.partition(".")[0]


def libraries_of(kind: type) -> set[str]:
    """The known libraries that define `kind` or a class that it inherits from."""
    return {library_of(base.__module__) for base in kind.__mro__} & LIBRARIES.keys()


@functools.cache
def _load(library: str) -> tuple[tuple[Swap | Finder, ...], tuple[str, ...]]:
    """The library's swaps, and the errors of the files that import a name which it lacks."""
    swaps, errors, pending = list[Swap | Finder](), [], [f"{__package__}.{library}"]
    while pending:
        try:
            module = import_module(pending.pop(0))
        except ImportError as error:
            if library_of(error.name or "") != library:
                raise
            errors.append(str(error).removesuffix(f" ({error.path})"))
            continue
        swaps += getattr(module, "SWAPS", ())
        files = pkgutil.iter_modules(getattr(module, "__path__", []), f"{module.__name__}.")
        pending += [file.name for file in files]
    return tuple(swaps), tuple(dict.fromkeys(errors))


def declared_swaps(library: str) -> tuple[Swap | Finder, ...]:
    return _load(library)[0]


def import_errors(library: str) -> tuple[str, ...]:
    return _load(library)[1]


def swap_for(declared: Swap | Finder, owner: type) -> Swap | None:
    """The swap that `declared` gives for this very class, if any."""
    if isinstance(declared, Swap):
        return declared if declared.owner_name == full_name(owner) else None
    return declared(owner)


def swaps_for(kind: type) -> list[Swap]:
    """The swaps of `kind` and of the classes that it inherits from, the nearest for each key."""
    swaps: dict[str, Swap] = {}
    for base in kind.__mro__:
        library = library_of(base.__module__)
        for declared in declared_swaps(library) if library in LIBRARIES else ():
            if swap := swap_for(declared, base):
                swaps.setdefault(swap.key, swap)
    return list(swaps.values())


def release(library: str) -> str:
    """Such as "torchvision 0.29.1", for a library that is imported."""
    return f"{library} {getattr(sys.modules[library], '__version__', '(no version)')}"


def _major_and_minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def is_tested(library: str) -> bool:
    known, version = LIBRARIES[library], str(getattr(sys.modules[library], "__version__", ""))
    oldest, newest = _major_and_minor(known.oldest), _major_and_minor(known.newest)
    return oldest <= _major_and_minor(version) <= newest
