"""The form that every format of labels is read into. It follows COCO's."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from pyops.io.classes import Category, Id
from pyops.io.images import Photo, Size
from pyops.io.summary import LeftOut

#: The parts of an annotation that a job can ask for.
Field = Literal["bbox", "segmentation", "keypoints"]
Format = Literal[
    "COCO",
    "COCO panoptic",
    "YOLO",
    "Pascal VOC",
    "instance maps",
    "label maps",
    "COCO captions",
    "text captions",
]


class Annotation(msgspec.Struct, gc=False):
    """One object, segment or result.

    The fields of type Any hold whatever the file has until `checks.checked` is asked for them.
    It sets the ones that it is not asked for to None.
    """

    category_id: Id
    image_id: Id
    #: [x, y, width, height], in pixels.
    bbox: Any = None
    #: A list of polygons, or RLE.
    segmentation: Any = None
    #: x, y and visibility of each in turn.
    keypoints: Any = None
    area: Any = None
    iscrowd: Any = False
    #: Of a result.
    score: Any = None
    #: A result's class, which `pyops predict` writes.
    name: Any = None
    #: CVAT writes these, so they show where a file is from.
    attributes: Any = None
    # The last two are renamed so that no field of a file fills them.
    #: In the panoptic format, its value in the image's `label_file`.
    segment_id: int | None = msgspec.field(default=None, name="pyops segment_id")
    #: Its index or line in its file, for messages.
    position: int = msgspec.field(default=0, name="pyops position")

    def to_coco(self) -> dict[str, Any]:
        """As a record for COCO's tools, which also want an "id"."""
        record: dict[str, Any] = {"image_id": self.image_id, "category_id": self.category_id}
        for name in "bbox", "segmentation", "keypoints", "area", "score":
            if (value := getattr(self, name)) is not None:
                record[name] = value
        record["iscrowd"] = int(self.iscrowd)
        if self.score is None and self.keypoints is not None:
            record["num_keypoints"] = self.count_keypoints()
        return record

    def count_keypoints(self) -> int:
        """Those that are labelled."""
        return sum(visibility > 0 for visibility in self.keypoints[2::3])


@dataclass(frozen=True)
class Image:
    id: Id
    #: As the labels give it, with forward slashes.
    file_name: str
    #: None if the labels do not say.
    size: Size | None
    annotations: list[Annotation] = field(default_factory=list)
    #: Its own file of labels, in formats that have one for each photo.
    label_file: Path | None = None
    #: None if only the labels were opened.
    photo: Photo | None = None
    captions: Sequence[str] = ()

    def require_photo(self) -> Photo:
        assert self.photo is not None, "only the labels were opened"
        return self.photo


@dataclass(frozen=True)
class Dataset:
    #: The file, folder or pattern that it was read from.
    path: Path
    format: Format
    images: list[Image]
    #: By id, in rising order.
    categories: dict[Id, Category]
    #: What the reader assumed, in sentences for the user.
    notes: Sequence[str] = ()
    left_out: Sequence[LeftOut] = ()

    @property
    def has_captions(self) -> bool:
        return self.format in ("COCO captions", "text captions")

    def annotations(self) -> Iterator[Annotation]:
        return (annotation for image in self.images for annotation in image.annotations)

    def with_images(self, images: Sequence[Image]) -> "Dataset":
        return dataclasses.replace(self, images=list(images))

    def relabelled(self, categories: Mapping[Id, Category]) -> "Dataset":
        """With the category that is given for each id. Those that have none are left out."""
        images = []
        for image in self.images:
            annotations = [
                annotation
                if annotation.category_id == category.id
                else msgspec.structs.replace(annotation, category_id=category.id)
                for annotation in image.annotations
                if (category := categories.get(annotation.category_id))
            ]
            images.append(dataclasses.replace(image, annotations=annotations))
        by_id = {category.id: category for category in categories.values()}
        return dataclasses.replace(self, images=images, categories=by_id)

    def locate(self, image: Image, annotation: Annotation) -> str:
        """The file and the record, to start a message with."""
        if self.format == "COCO":
            photo = image.file_name or f"image {image.id!r}"
            return f"{self.path}: annotations[{annotation.position}], on {photo}"
        if self.format == "COCO panoptic":
            return f"{self.path}: segments_info[{annotation.position}] of image {image.id!r}"
        record = "line" if self.format == "YOLO" else "object"
        return f"{image.label_file}: {record} {annotation.position}"
