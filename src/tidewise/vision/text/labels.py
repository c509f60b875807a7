"""Reading text boxes from COCO JSON or YOLO label files. Every class counts as text."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, FiniteFloat

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.stored import read_json
from tidewise.vision.pictures import Warn, find_pictures, open_sized
from tidewise.vision.running import each_readable

MAX_COCO_BYTES, MAX_YOLO_BYTES = 2**30, 2**22
SLACK = 1.5  # tools write boxes that pass the edge a little; anything past this is in pixels


class Labelled(NamedTuple):
    path: Path
    size: tuple[int, int]
    boxes: Array
    """(n, 4), as shares of the width and height."""


class _Picture(BaseModel, coerce_numbers_to_str=True):
    id: str
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class _Annotation(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = None


class Coco(BaseModel):
    images: list[_Picture]
    annotations: list[_Annotation]


def read_labels(data: Path, warn: Warn) -> list[Labelled]:
    """`data` is a COCO file, or a folder of pictures with YOLO label files."""
    if not data.exists():
        raise InputError(f"{data} does not exist")
    labelled = _yolo(data, warn) if data.is_dir() else _coco(data, warn)
    if not any(len(each.boxes) for each in labelled):
        raise InputError(
            f"{data} gives no box on a picture that can be read. Name a COCO JSON file, or a folder with a YOLO "
            "file NAME.txt beside each picture or in labels/ beside images/; or name nothing, to train on rendered text"
        )
    return labelled


def _coco(file: Path, warn: Warn) -> list[Labelled]:
    coco, boxes = read_json(Coco, file, MAX_COCO_BYTES), defaultdict(list)
    for annotation in coco.annotations:
        if not annotation.iscrowd:
            x, y, width, height = annotation.bbox
            boxes[annotation.image_id].append((x, y, x + width, y + height))
    if unknown := boxes.keys() - {entry.id for entry in coco.images}:
        raise InputError(f"{file} has a box for the image_id {min(unknown)}, which is not among its images")
    all_shares = all(max(box) <= SLACK for own in boxes.values() for box in own)  # and not pixels, as COCO has them
    here, split = file.resolve().parent, file.stem.rpartition("_")[2]
    roots = [here / name for name in (".", "images", "data", split)]
    roots += [here.parent / name for name in (f"images/{split}", split, "images", ".")]

    def read(entry: _Picture) -> Labelled:
        name = entry.file_name.replace("\\", "/")
        path = next((root / name for root in roots if (root / name).is_file()), here / name)
        size = open_sized(path, 32)[1]
        stated = entry.width or size[0], entry.height or size[1]
        if min(stated) <= 0 or abs(math.log(stated[0] * size[1] / stated[1] / size[0])) > 0.05:
            raise InputError(
                f"{file} gives {path} as {stated[0]:g}x{stated[1]:g}, but upright it is {size[0]}x{size[1]}; "
                "boxes must be drawn on the picture as it is shown"
            )
        own = np.reshape(boxes.get(entry.id, []), (-1, 4))
        shares = all_shares or (own.max(initial=0) <= SLACK and (own != own.round()).any())
        return Labelled(path, size, _inside(own if shares else own / (stated * 2)))

    return [labelled for _, labelled in each_readable(read, coco.images, warn)]


def _yolo(folder: Path, warn: Warn) -> list[Labelled]:
    files = {path: _label_file(path) for path in find_pictures(folder.resolve())}
    posed = _has_keypoints(folder.resolve())
    known = {path: file for path, file in files.items() if file}
    if known and len(known) < len(files):
        warn(f"{len(files) - len(known):,} of {len(files):,} pictures have no label file, and count as having no text")

    def read(path: Path) -> Labelled:
        return Labelled(
            path, open_sized(path, 32)[1], _yolo_boxes(known[path], posed) if path in known else np.zeros((0, 4))
        )

    return [labelled for _, labelled in each_readable(read, files if known else (), warn)]


def _label_file(picture: Path) -> Path | None:
    places = [picture]
    for parent in picture.parents:
        if parent.name.lower() == "images":
            places += [parent.with_name(name) / picture.relative_to(parent) for name in ("labels", "Labels")]
    files = (place.with_suffix(suffix) for place in places for suffix in (".txt", ".TXT"))
    return next((file for file in files if file.is_file()), None)


def _has_keypoints(folder: Path) -> bool:
    """Keypoints with no visibility look just like a polygon, and only the data set's description tells them apart."""
    files = (file for place in (folder, *folder.parents[:2]) for file in place.glob("*.y*ml") if file.is_file())
    small = (file for file in files if file.stat().st_size <= MAX_YOLO_BYTES)
    return any(re.search(rb"(?m)^kpt_shape:", file.read_bytes()) for file in small)


def _is_pose(values: Array) -> bool:
    """A box, then each keypoint's x, y and visibility. That is 0, 1 or 2, or in a model's output a confidence."""
    if len(values) < 7 or len(values) % 3 != 1:
        return False
    points = values[4:].reshape(-1, 3)
    near = (np.abs(points[:, :2] - values[:2]) <= values[2:4]).all(1) | (points[:, 2] == 0)
    return bool(len(values) % 2 or (points[:, 2] == 2).any() or (np.isin(points[:, 2], (0, 1)) & near).all())


def _yolo_boxes(file: Path, posed: bool = False) -> Array:
    if file.stat().st_size > MAX_YOLO_BYTES:
        raise InputError(f"{file} is larger than the limit of {MAX_YOLO_BYTES:,} bytes")
    boxes = []
    for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not (cells := line.split() if len(line.split()) > 4 else line.replace(",", " ").split()):
            continue
        try:
            values = np.array([float(cell.rstrip(",").replace(",", ".")) for cell in cells[1:]])
            values = values[:4] if posed or _is_pose(values) else values
            if len(values) < 4 or not (np.abs(values) <= SLACK).all():
                raise ValueError
            if len(values) <= 5:  # the fifth is a confidence
                boxes.append([*(values[:2] - values[2:4] / 2), *(values[:2] + values[2:4] / 2)])
            else:
                boxes.append([*values.reshape(-1, 2).min(0), *values.reshape(-1, 2).max(0)])
        except ValueError:
            raise InputError(
                f"{file}, line {number}, is {line[:60]!r}; expected a class, then a box's centre x, centre y, width "
                "and height (or a polygon's points) as shares of the picture from 0 to 1"
            ) from None
    return _inside(np.reshape(boxes, (-1, 4)))


def _inside(boxes: Array) -> Array:
    boxes = boxes.clip(0, 1)
    kept: Array = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]
    return kept
