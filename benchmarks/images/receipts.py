"""The text detector on receipts, every fifth held out, beside RapidOCR's. Training is timed in CPU time."""

import argparse
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tidewise.vision.pictures import open_picture
from tidewise.vision.text.boxes import quality
from tidewise.vision.text.detector import Detector
from tidewise.vision.text.labels import read_labels
from tidewise.vision.text.training import TextJob, train_detector
from tidewise.vision.workers import Workers


def receipts(data):
    folder = data.resolve() / "images" / "receipts"
    rows = [json.loads(line) for line in (folder / "boxes.jsonl").read_text().splitlines()]
    rows = [{**row, "image": folder / row["image"]} for row in rows]
    return [row for place, row in enumerate(rows) if place % 5 != 4], rows[4::5]


def as_labels(rows):
    """Through a COCO file, as a user's would come."""
    images = [{"id": place, "file_name": str(row["image"])} for place, row in enumerate(rows)]
    annotations = [
        {"image_id": place, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for place, row in enumerate(rows)
        for x0, y0, x1, y1 in row["boxes"]
    ]
    with TemporaryDirectory() as scratch:
        Path(scratch, "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
        return read_labels(Path(scratch, "coco.json"), print)


def rapid_ocr():
    from rapidocr import RapidOCR

    settings = {"Global.use_cls": False, "Global.use_rec": False, "EngineConfig.onnxruntime.intra_op_num_threads": 1}
    engine = RapidOCR(params=settings)

    def find(picture):
        corners = engine(picture).boxes
        return np.zeros((0, 4)) if corners is None else np.hstack([np.min(corners, 1), np.max(corners, 1)])

    return find


def report(name, find, rows):
    pictures, start_s = [open_picture(row["image"]) for row in rows], time.process_time()
    found = [find(picture) for picture in pictures]
    each_ms = (time.process_time() - start_s) / len(rows) * 1000
    precision, recall, f1 = quality(zip(found, (np.array(row["boxes"], float) for row in rows), strict=True))
    print(f"{name:<32} F1 {f1:.3f}  precision {precision:.3f}  recall {recall:.3f}  {each_ms:.0f} CPU-ms a picture")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("tidewise-demo/receipts"), help="models here are used again")
    options = parser.parse_args()
    learned, held = receipts(options.data)
    for name, labelled, sides in ("receipts", as_labels(learned), (608, 512, 416)), ("rendered", (), (608,)):
        if not (options.out / name / "manifest.json").exists():
            start_s = time.process_time()
            outcome = train_detector(TextJob(options.out / name, labelled), Workers(note=print))
            print(f"Trained on {name} in {(time.process_time() - start_s) / 60:.1f} CPU-minutes: {outcome}")
        detector = Detector(options.out / name)
        for side in sides:
            report(f"Tidewise, {name}, side {side}", lambda p, d=detector, side=side: d.find(p, side)[0], held)
    report("RapidOCR", rapid_ocr(), held)


if __name__ == "__main__":
    main()
