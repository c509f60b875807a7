"""Finding the text in a folder, and writing it as boxes, annotated pictures and crops."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import ImageDraw

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.durable import commit, naming
from tidewise.contracts.output import Output
from tidewise.vision.pictures import Warn, open_picture
from tidewise.vision.running import Progress, each_readable
from tidewise.vision.text.detector import Detector

FORMAT, VERSION = "tidewise.boxes", 1
BOXES, ANNOTATED, CROPS = "boxes.json", "annotated", "crops"
RESULTS = BOXES, ANNOTATED, CROPS
CROP_MARGIN = 0.04, 0.15  # of a line's width and height, so that no letter is cut
ANNOTATED_SIDE = 1600
NAME_BYTES = 255  # the most that common file systems take


def is_result(path: Path) -> bool:
    """Something that an earlier run wrote: it may be replaced, and is not searched."""
    with suppress(OSError):
        if path.name in RESULTS:
            with path.with_name(BOXES).open("rb") as file:
                return FORMAT.encode() in file.read(64)
    return False


def check_out(out: Path, folder: Path) -> None:
    """Results are replaced whole, so none of them may have been added to or edited."""
    if out.exists() and not out.is_dir():
        raise InputError(f"cannot write in {out}: it is not a folder")
    output = Output(out)
    if not output.recorded and is_result(out / BOXES):
        output.note(_listed(out))
    lost = [path for name, path in _files(out).items() if not output.owns(name)]
    for path in lost or [out / each for each in RESULTS if folder.resolve().is_relative_to((out / each).resolve())]:
        raise InputError(f"{path} would be lost, as it is yours or was edited; move it, or name another --out")


def write_results(
    detector: Detector, side: int | None, folder: Path, paths: Sequence[Path], out: Path, warn: Warn, progress: Progress
) -> dict[str, Any]:
    """The last run's results are replaced only once all are written. Returns what is in BOXES."""
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out, prefix=".draft") as scratch, naming(out):
        draft, pictures = Path(scratch), []
        for _, entry in each_readable(
            lambda path: _one(detector, side, path, path.relative_to(folder), draft), paths, warn
        ):
            pictures.append(entry)
            progress("Finding text", len(pictures), len(paths))
        if not pictures:
            raise InputError(f"no picture in {folder} can be read")
        document = {"format": FORMAT, "version": VERSION, "pictures": pictures}
        (draft / BOXES).write_text(json.dumps(document), encoding="utf-8")
        for name in (ANNOTATED, CROPS):
            (draft / name).mkdir(exist_ok=True)
        check_out(out, folder)  # again, since a run is long
        output, earlier, written = Output(out), _files(out), _files(draft)
        output.note(written)
        for name in (ANNOTATED, CROPS, BOXES):
            if (out / name).is_dir():
                (out / name).rename(draft / f"old-{name}")
            commit(draft / name, out / name)
        output.note({}, forget=earlier.keys() - written.keys())
    return document


def _files(out: Path) -> dict[str, Path]:
    paths = (path for name in RESULTS for path in (out / name, *(out / name).rglob("*")))
    return {path.relative_to(out).as_posix(): path for path in paths if path.is_file()}


def _listed(out: Path) -> dict[str, Path]:
    """Version 1 of the results has no record. Its files are those that BOXES lists, and that are no newer."""
    try:
        pictures, written_s = json.loads((out / BOXES).read_bytes())["pictures"], (out / BOXES).stat().st_mtime
        names = {BOXES, *(each["annotated"] for each in pictures)}
        names |= {line["crop"] for each in pictures for line in each["lines"]}
    except (ValueError, KeyError, TypeError):
        return {}
    return {name: path for name, path in _files(out).items() if name in names and path.stat().st_mtime <= written_s}


def reading_order(boxes: Array) -> list[int]:
    """Top to bottom, and left to right among boxes whose middles lie within the height of a row's first."""
    rows: list[list[int]] = []
    for box in np.argsort(boxes[:, 1] + boxes[:, 3], kind="stable").tolist():
        if not rows or (boxes[box, 1] + boxes[box, 3]) / 2 > boxes[rows[-1][0], 3]:
            rows.append([])
        rows[-1].append(box)
    return [box for row in rows for box in sorted(row, key=lambda box: boxes[box, 0])]


def _jpeg_name(name: str) -> str:
    """One that has no room for `.jpg` is cut short, and kept apart from others by its digest."""
    whole = os.fsencode(name)
    if len(whole) + len(".jpg") <= NAME_BYTES:
        return f"{name}.jpg"
    return f"{whole[:200].decode(errors='ignore')}-{hashlib.sha256(whole).hexdigest()[:16]}.jpg"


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
    width, annotated = picture.width, ANNOTATED / name.with_name(_jpeg_name(name.name))
    picture.thumbnail((ANNOTATED_SIDE, ANNOTATED_SIDE))
    for box in boxes * picture.width / width:
        ImageDraw.Draw(picture).rectangle(box.tolist(), outline="#ff00c8", width=1 + max(picture.size) // 600)
    (draft / annotated).parent.mkdir(parents=True, exist_ok=True)
    picture.save(draft / annotated, quality=88)
    return {**entry, "annotated": annotated.as_posix(), "lines": lines}
