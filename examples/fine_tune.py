"""Fine-tunes a model on your photos, scores it on some that it has not seen, and draws its results.

docs/guides/fine-tune.md explains how to use it. It needs the `models` extra.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from PIL import Image, ImageDraw

import pyops

DEMO_SIDE = 128
DEMO_SCHEDULE = {"steps": 100, "batch_size": 4, "crop": DEMO_SIDE}


def draw_demo_data(folder: Path, count: int = 100) -> tuple[Path, Path]:
    """Photos of a triangle or a square, and their COCO file."""
    rng = random.Random(0)
    photos, labels = folder / "photos", folder / "labels.json"
    photos.mkdir()
    categories = [{"id": 1, "name": "triangle"}, {"id": 2, "name": "square"}]
    images, annotations = [], []
    for number in range(count):
        side, category = rng.randint(30, 70), rng.choice(categories)
        x, y = rng.randint(0, DEMO_SIDE - side), rng.randint(0, DEMO_SIDE - side)
        base = [x + side, y + side, x, y + side]
        top = [x + side // 2, y] if category["name"] == "triangle" else [x, y, x + side, y]
        photo = Image.new("RGB", (DEMO_SIDE, DEMO_SIDE), tuple(rng.choices(range(100), k=3)))
        ImageDraw.Draw(photo).polygon(top + base, tuple(rng.choices(range(128, 256), k=3)))
        file_name = f"{number}.png"
        photo.save(photos / file_name)
        size = {"width": DEMO_SIDE, "height": DEMO_SIDE}
        images.append({"id": number, "file_name": file_name, **size})
        ids = {"id": number, "image_id": number, "category_id": category["id"]}
        annotations.append({**ids, "bbox": [x, y, side, side], "segmentation": [top + base]})
    coco = {"images": images, "annotations": annotations, "categories": categories}
    labels.write_text(json.dumps(coco))
    return photos, labels


def print_scores(report: dict[str, Any]) -> None:
    print(f"\nOn {report['items']} held-out examples:")
    print(f"{'':24}{'model':>8}{'baseline':>10}")
    for name, score in report["scores"].items():
        print(f"{name:24}{score:8.3f}{report['baseline_scores'][name]:10.3f}")


def main(
    images: Annotated[
        Path | None, typer.Argument(help="The folder of photos. By default, drawn shapes.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Argument(help="A COCO file, or a folder of YOLO, VOC or PNG labels.")
    ] = None,
    model: Annotated[str, typer.Option(help="Such as mask_rcnn or unet.")] = "centernet",
    backbone: Annotated[
        str, typer.Option(help="A network of timm, or a detector of torchvision.")
    ] = "resnet18.a1_in1k",
    pretrained: Annotated[bool, typer.Option(help="Download the backbone's weights.")] = True,
    hold_out: Annotated[int, typer.Option(min=1, help="Validate on the first N photos.")] = 20,
    steps: Annotated[int | None, typer.Option(min=1)] = None,
    batch_size: Annotated[int | None, typer.Option(min=1)] = None,
    crop: Annotated[int | None, typer.Option(help="An example's longer side.")] = None,
    learning_rate: float = 1e-3,
    predict: Annotated[
        Path | None, typer.Option(help="A photo or a folder of photos to draw the results on.")
    ] = None,
    output: Annotated[Path, typer.Option(help="Each run gets a new folder in here.")] = Path(
        "runs"
    ),
) -> None:
    """Fine-tune a reference model on your own photos and labels."""
    given = {"steps": steps, "batch_size": batch_size, "crop": crop}
    schedule: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if images is None:
        output.mkdir(parents=True, exist_ok=True)
        images, labels = draw_demo_data(Path(tempfile.mkdtemp(prefix="shapes-", dir=output)))
        schedule, predict = DEMO_SCHEDULE | schedule, predict or images / "0.png"
    if labels is None:
        raise ValueError("give the labels after the photos")
    if predict and not predict.exists():
        raise ValueError(f"--predict: there is no {predict}")

    held_out = f":{hold_out}"
    run = pyops.models.train(
        model,
        images,
        labels,
        val_items=held_out,
        model_options={"backbone": backbone, "pretrained": pretrained},
        learning_rate=learning_rate,
        output=output,
        **schedule,
    )
    print_scores(pyops.models.evaluate(run, images, labels, items=held_out))
    if predict:
        results = pyops.models.predict(run, predict, output=run)
        print(f"The pictures and results.json are in {results.folder}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
