import pytest

for module in "timm", "lightning", "scipy", "torchvision":
    pytest.importorskip(module)
