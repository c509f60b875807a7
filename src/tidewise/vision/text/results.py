"""Finding the text in a folder, and writing it as boxes, annotated pictures and crops."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import ImageDraw

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.vision.pictures import Warn, open_picture
from tidewise.vision.running import Progress, each_readable
from tidewise.vision.text.detector import Detector

FORMAT, VERSION = "tidewise.boxes", 1
BOXES, ANNOTATED, CROPS = "boxes.json", "annotated", "crops"
CROP_MARGIN = 0.04, 0.15  # of a line's width and height, so that no letter is cut
ANNOTATED_SIDE = 1600


def is_result(path: Path) -> bool:
    """Something that an earlier run wrote: it may be replaced, and is not searched."""
    with suppress(OSError):
        if path.name in (BOXES, ANNOTATED, CROPS):
            with path.with_name(BOXES).open("rb") as file:
                return FORMAT.encode() in file.read(64)
    return False


def check_out(out: Path, folder: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"cannot write in {out}: it is not a folder")
    for path in (out / name for name in (BOXES, ANNOTATED, CROPS)):
        if (path.exists() and not is_result(path)) or folder.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{path} would be lost; name another --out")


def write_results(
    detector: Detector, side: int | None, folder: Path, paths: Sequence[Path], out: Path, warn: Warn, progress: Progress
) -> dict[str, Any]:
    """The last run's results are replaced only once all are written. Returns what is in BOXES."""
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out, prefix=".draft") as scratch:
        draft, pictures = Path(scratch), []
        for _, entry in each_readable(
            lambda path: _one(detector, side, path, path.relative_to(folder), draft), paths, warn
        ):
            pictures.append(entry)
            progress("Finding text", len(pictures), len(paths))
        document = {"format": FORMAT, "version": VERSION, "pictures": pictures}
        (draft / BOXES).write_text(json.dumps(document), encoding="utf-8")
        for name in (ANNOTATED, CROPS):
            (draft / name).mkdir(exist_ok=True)
        for name in (BOXES, ANNOTATED, CROPS):
            if (out / name).is_dir():
                (out / name).rename(draft / f"old-{name}")
            (draft / name).replace(out / name)
    return document


def reading_order(boxes: Array) -> list[int]:
    """Top to bottom, and left to right among boxes whose middles lie within the height of a row's first."""
    rows: list[list[int]] = []
    for box in np.argsort(boxes[:, 1] + boxes[:, 3], kind="stable").tolist():
        if not rows or (boxes[box, 1] + boxes[box, 3]) / 2 > boxes[rows[-1][0], 3]:
            rows.append([])
        rows[-1].append(box)
    return [box for row in rows for box in sorted(row, key=lambda box: boxes[box, 0])]


def _one(detector: Detector, side: int | None, path: Path, name: Path, draft: Path) -> dict[str, Any]:
    picture, lines = open_picture(path), []
    entry = {"path": str(path), "width": picture.width, "height": picture.height}
    boxes, scores = detector.find(picture, side)
    for number, place in enumerate(reading_order(boxes), 1):
        box, crop = boxes[place], Path(CROPS, name, f"{number:04}.png")
        wider = (box + np.outer([-1, 1], 2 + (box[2:] - box[:2]) * CROP_MARGIN).ravel()).clip(0, picture.size * 2)
        (draft / crop).parent.mkdir(parents=True, exist_ok=True)
        picture.crop(tuple(wider)).save(draft / crop, compress_level=3)
        corners = [*np.floor(box[:2] + 0.25).astype(int).tolist(), *np.ceil(box[2:] - 0.25).astype(int).tolist()]
        lines.append({"box": corners, "score": round(float(scores[place]), 3), "crop": crop.as_posix()})
    width, annotated = picture.width, Path(ANNOTATED, f"{name}.jpg")
    picture.thumbnail((ANNOTATED_SIDE, ANNOTATED_SIDE))
    for box in boxes * picture.width / width:
        ImageDraw.Draw(picture).rectangle(box.tolist(), outline="#ff00c8", width=1 + max(picture.size) // 600)
    (draft / annotated).parent.mkdir(parents=True, exist_ok=True)
    picture.save(draft / annotated, quality=88)
    return {**entry, "annotated": annotated.as_posix(), "lines": lines}
