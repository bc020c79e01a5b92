import torch

from tests.patching import deformable
from tests.patching.examples import Example


@torch.no_grad()
def predict(model):
    output = model(deformable.images()[:1])
    return output.masks_queries_logits if "masks_queries_logits" in output else output.logits


# One model for each way in which transformers calls it.
EXAMPLES = [
    Example(
        name,
        "transformers",
        lambda name=name: deformable.build(name),
        predict,
        {"deformable_attention": calls},
    )
    for name, calls in {"DeformableDetr": 3, "Mask2Former": 1, "RTDetrV2": 2, "DFine": 2}.items()
]
