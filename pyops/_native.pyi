from typing import Any

from numpy.typing import NDArray

compiler: str
cuda_version: str
cuda_architectures: str

def instruction_sets() -> list[str]: ...
def rle_dicts(
    found: NDArray[Any], count: int, height: int, width: int, compressed: bool
) -> list[Any] | int: ...
def rle_edges(counts: list[Any], height: int, width: int) -> NDArray[Any]: ...
def rle_iou(a: list[Any], b: list[Any], height: int, width: int) -> NDArray[Any]: ...
