"""Starting and resuming training runs."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import torch

from pyops.io.labels import reading_once
from pyops.models import registry
from pyops.models.common.dataset import SELECTIVE_SEARCH, DatasetOptions
from pyops.models.common.model import STRIDE, at_least, one_of
from pyops.models.common.progress import Log, print_now
from pyops.models.engine import runs, trainer, transfer
from pyops.models.engine.devices import select_device
from pyops.models.engine.recipe import Recipe, RunSamples
from pyops.models.engine.sheet import draw_sheet, save_sheet

_MACHINE = {"devices", "nodes", "workers", "save_every"}
_SCHEDULE = {"steps", "batch_size", "learning_rate", "freeze_norm", "precision", "validate_every"}
_VALIDATION = {"val_images", "val_labels", "val_items", "val_proposals"}
_GRADIENTS_ONLY = {"init", *_MACHINE, *_SCHEDULE, *_VALIDATION}
_DEFAULT_VALIDATIONS = 10
# The models' options that may be a path, or else a name to download.
_PATH_OPTIONS = {"weights", "checkpoint", "text_encoder"}


def _validation_set(training: DatasetOptions, options: dict[str, Any]) -> DatasetOptions | None:
    """It is read with the training set's options."""
    given = {key.removeprefix("val_"): str(options[key]) for key in options.keys() & _VALIDATION}
    if not given and "validate_every" not in options:
        return None
    if "labels" not in given and ("images" in given or "items" not in given):
        raise ValueError("to validate, give --val-images and --val-labels, or --val-items")
    has_proposal_file = training.proposals not in (None, SELECTIVE_SEARCH)
    if has_proposal_file and "images" in given and "proposals" not in given:
        raise ValueError("--proposals is for the training photos. Give --val-proposals too")
    changes: dict[str, Any] = {"items": ":"} | given
    return dataclasses.replace(training, **changes)


def _other_items(val_items: str) -> str:
    """The photos that are left to train on."""
    start, _, stop = val_items.partition(":")
    is_from_first = start in ("", "0")
    if is_from_first and stop:
        return f"{stop}:"
    if not is_from_first and not stop:
        return f":{start}"
    raise ValueError(
        f"--val-items {val_items} is not the first or the last part of the photos. Choose those "
        "to train on with --items"
    )


def _check_options(name: str, options: dict[str, Any]) -> None:
    spec = registry.lookup(name)
    if spec.training == "none":
        raise ValueError(f"{name} needs no training. Use it by name, in `pyops predict {name}`")
    if spec.training == "fit":
        registry.refuse_options(name, options.keys() & {"augment", *_GRADIENTS_ONLY})
    if "proposals" not in spec.takes:
        registry.refuse_options(name, options.keys() & {"val_proposals"})
    general = {"model_options", "crop", "seed", *_GRADIENTS_ONLY}
    registry.require_options_apply(name, options.keys() - general)
    if "init" in options and options.get("model_options", {}).get("weights"):
        raise ValueError("--init gives the first weights, so leave out --set weights")
    counts = options.keys() & {"steps", "validate_every", "crop"}
    at_least(1, **{key: options[key] for key in counts})
    if "batch_size" in options:
        at_least(spec.task.min_batch_size, batch_size=options["batch_size"])
    at_least(0, learning_rate=options.get("learning_rate", 0))
    one_of("precision", options.get("precision", "32-true"), "32-true", "bf16-mixed", "16-mixed")
    if options.get("crop", 0) % STRIDE:
        raise ValueError(f"--crop must be a multiple of {STRIDE}, got {options['crop']}")


def _with_absolute_paths(model_options: dict[str, Any]) -> dict[str, Any]:
    """As text, for the recipe's JSON. The run can then be resumed from any folder."""
    absolute = dict(model_options)
    for key, value in model_options.items():
        is_local = key in _PATH_OPTIONS and isinstance(value, str) and os.path.exists(value)
        if is_local or isinstance(value, Path):
            absolute[key] = os.path.abspath(value)
    return absolute


def _plan(
    name: str,
    images: Path | str,
    labels: Path | str,
    earlier: runs.Checkpoint | None,
    model_options: dict[str, Any] | None = None,
    crop: int | None = None,
    seed: int = Recipe.seed,
    **options: Any,
) -> Recipe:
    spec, model_options = registry.lookup(name), _with_absolute_paths(model_options or {})
    if "proposals" in spec.takes:
        options.setdefault("proposals", SELECTIVE_SEARCH)
    if "val_items" in options and not options.keys() & {"items", "val_images"}:
        options["items"] = _other_items(str(options["val_items"]))
    if earlier and earlier.recipe.model == name:
        crop = crop or earlier.recipe.task.crop
    augment = options.pop("augment", spec.training == "gradients")
    dataset_options = {key: options[key] for key in options.keys() - _GRADIENTS_ONLY}
    dataset = DatasetOptions(str(images), str(labels), **dataset_options)
    validation = _validation_set(dataset, options)
    data = spec.task.data.survey(dataset, crop or spec.task.default_crop)
    if "augment" in spec.task.options:
        data = dataclasses.replace(data, augment=augment)

    surveyed = {k: v for k, v in data.model_options().items() if k in registry.option_names(name)}
    for key in surveyed.keys() & model_options:
        origin = "--crop" if key == "size" else "the labels"
        raise ValueError(f"{key} comes from {origin}, and cannot be set")
    inherited = transfer.inherited_options(name, earlier.recipe) if earlier else {}
    model_options = registry.with_defaults(name, **inherited | surveyed | model_options)
    fields = spec.task.default_schedule(model_options) if spec.task.default_schedule else {}
    fields |= {key: options[key] for key in options.keys() & _SCHEDULE}
    if validation:
        steps = fields.get("steps", Recipe.steps)
        fields.setdefault("validate_every", math.ceil(steps / _DEFAULT_VALIDATIONS))
    init = os.path.abspath(earlier.path) if earlier else None
    return Recipe(
        name, model_options, data, dataset, seed=seed, validation=validation, init=init, **fields
    )


def _prepare(
    recipe: Recipe, earlier: runs.Checkpoint | None, output: Path, log: Log
) -> tuple[Path, RunSamples]:
    """Whatever can be wrong with the options or the data is found before the folder appears."""
    torch.manual_seed(recipe.seed)
    if earlier:
        model, text = transfer.transfer(earlier, recipe)
        log(text)
    else:
        model = recipe.create_model()
    samples, held_out = opened = recipe.open_samples()
    log(str(samples.summary))
    sheets = {"examples.jpg": draw_sheet(recipe.task, samples)}
    if held_out is not None:
        log(f"For validation:\n{held_out.summary}")
        if held_out.summary.classes and not any(row.count for row in held_out.summary.classes):
            raise ValueError(
                f"{held_out.summary.labels} has nothing to score on the validation photos, so no "
                "checkpoint could be the best"
            )
        sheets["val-examples.jpg"] = draw_sheet(recipe.validation_data(), held_out)
        if shared := len({x.photo for x in samples} & {x.photo for x in held_out}):
            photos = "1 validation photo is" if shared == 1 else f"{shared} validation photos are"
            log(f"{photos} also trained on, which flatters the scores.")

    def fill(folder: Path) -> None:
        for name, sheet in sheets.items():
            save_sheet(sheet, folder / name)
        if earlier:  # A copy, because the earlier run may be resumed or deleted.
            runs.save_weights(folder / runs.INITIAL, model, recipe, 0)

    run = runs.create(output, recipe, fill)
    log(f"{run}: {recipe.task.describe()}")
    log(f"Check the labels in {' and '.join(str(run / name) for name in sheets)}")
    return run, opened


def train(
    model: str | None = None,
    images: Path | str | None = None,
    labels: Path | str | None = None,
    *,
    resume: Path | str | None = None,
    output: Path | str = "runs",
    prepare_only: bool = False,
    device: str | None = None,
    log: Log = print_now,
    **options: Any,
) -> Path:
    """Trains a reference model, or resumes a run, as `pyops train` does.

    Args:
        model: The model's name, such as `"mask_rcnn"`.
        images: The folder of photos.
        labels: The file or folder of their labels.
        resume: The folder of a run to go on with, in place of `model`, `images` and `labels`.
        output: The folder in which the run's own folder is made.
        prepare_only: Whether to stop once the data is checked and the run's folder is made.
        device: `"cpu"`, `"cuda"` or a GPU such as `"cuda:1"`. The default is a GPU if there is one.
        log: A function that takes each line that the command would print.
        **options: The command's other options, with underscores, such as `steps`, `val_images` and
            `init`. `model_options` is a dict, in place of `--set`.

    Returns:
        The run's folder.

    Raises:
        ValueError: If an option is wrong or does not apply to the model, or the data fails a check.
    """
    trainer.join_parent_run(log)
    options = {key: value for key, value in options.items() if value is not None}
    machine_options = {key: options[key] for key in options.keys() & _MACHINE}
    machine = trainer.Machine(select_device(device), **machine_options)
    samples = None
    if resume:
        given = {"model": model, "images": images, "labels": labels} | options
        if settled := [k for k, v in given.items() if v is not None and k not in _MACHINE]:
            raise ValueError(f"{resume} has settled its {', '.join(settled)}. Start a new run")
        run = Path(resume).parent if Path(resume).name == runs.LAST else Path(resume)
    elif not (model and images and labels):
        raise ValueError("give a model, --images and --labels, or else --resume")
    elif not prepare_only and (machine.nodes > 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        raise ValueError(
            "each process would start a run of its own. Make one with --prepare-only, in a "
            "folder that all can see, and start them with --resume"
        )
    else:
        _check_options(model, options)
        earlier = runs.Checkpoint.read(options["init"]) if "init" in options else None
        with reading_once():
            recipe = _plan(model, images, labels, earlier, **options)
            machine.check(recipe)
            run, samples = _prepare(recipe, earlier, Path(output), log)
    if not prepare_only:
        has_trained = trainer.run_to_end(run, machine, log, samples)
        if int(os.environ.get("RANK", 0)) == int(os.environ.get("LOCAL_RANK", 0)) == 0:
            log(f"Saved {run / runs.LAST}" if has_trained else f"{run} was finished already.")
            if (run / runs.BEST).exists():
                log(f"{runs.Checkpoint.read(run).origin()} `eval` and `predict` use it.")
    return run
