from typing import Any

from numpy.typing import NDArray

compiler: str
cuda_version: str
cuda_architectures: str

def instruction_sets() -> list[str]: ...
def rle_strings(found: NDArray[Any], count: int, pixels: int) -> list[bytes]: ...
def rle_iou(a: list[Any], b: list[Any], pixels: int) -> NDArray[Any]: ...
