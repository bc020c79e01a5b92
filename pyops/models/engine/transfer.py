"""Starting a model from an earlier run's weights."""

import dataclasses
from typing import Any

from pyops.models import registry
from pyops.models.common.model import Model
from pyops.models.engine.recipe import Recipe
from pyops.models.engine.runs import Checkpoint


def inherited_options(name: str, earlier: Recipe) -> dict[str, Any]:
    """The earlier run's options: all for the same model, and the backbone for another."""
    if name != earlier.model:
        return {"backbone": earlier.options["backbone"]} if earlier.options.get("backbone") else {}
    keys = registry.option_names(name)
    return {key: earlier.options[key] for key in keys if key in earlier.options}


def _output_keys(recipe: Recipe, model: Model) -> set[str]:
    """The weights that belong to classes or keypoints: those whose shape follows their number."""
    counts = {"num_classes", "num_keypoints", "num_stuff"} & recipe.options.keys()
    options = recipe.options | {key: recipe.options[key] + 1 for key in counts}
    larger = dataclasses.replace(recipe, options=options).create_blank_model().state_dict()
    return {key for key, value in model.state_dict().items() if larger[key].shape != value.shape}


def transfer(earlier: Checkpoint, recipe: Recipe) -> tuple[Model, str]:
    """The recipe's model with each earlier weight that fits, and a sentence that says how many."""
    model = earlier.create_blank_model(recipe)
    state = model.state_dict(keep_vars=True)
    shapes = {key: value.shape for key, value in earlier.weights.items()}
    taken = {key for key, value in state.items() if shapes.get(key) == value.shape}
    backbone = set(model.pretrained_parameters())
    if any(value in backbone for key, value in state.items() if key not in taken):
        raise ValueError(
            f"{earlier.path} is of {earlier.recipe.model}, and its backbone does not fit this "
            f"{recipe.model}. Use the same model, or one of its family, with the same backbone"
        )
    has_same_outputs = earlier.recipe.task.output_names() == recipe.task.output_names()
    if not has_same_outputs:
        taken -= _output_keys(recipe, model)
    model.load_state_dict({key: earlier.weights[key] for key in taken}, strict=False)
    recipe.initialize(model)
    text = f"Starting from {earlier.path}, with {len(taken)} of the model's {len(state)} tensors."
    return model, text if has_same_outputs else f"{text} The classes differ, and start anew."
