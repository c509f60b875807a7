import json

import numpy as np
import pytest
from PIL import Image

from tidewise._errors import InputError
from tidewise.vision.text.labels import read_labels

BOX = [[0.1, 0.2, 0.5, 0.4]]


def put(path, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (200, 100)).save(path) if text is None else path.write_text(text, encoding="utf-8")
    return path


def coco(image=(), annotation=()):
    images, annotations = [{"id": 7, "file_name": "a.png", **dict(image)}], [{"image_id": 7, "bbox": [20, 20, 80, 20]}]
    return json.dumps({"images": images, "annotations": [{**annotations[0], **dict(annotation)}]})


@pytest.mark.parametrize(
    "text",
    [
        "0 0.3 0.3 0.4 0.2",
        "\ufeff\r\n3\t.3\t.3\t4e-1\t0.2 \r\n\r\n",
        "0,0.3,0.3,0.4,0.2",
        "0 0.3 0.3 0.4 0.2 0.2 0.3 1 0.4 0.3 1",
        "0 0.3 0.3 0.4 0.2 0.2 0.3 2 0 0 0 0.4 0.3 2",
        "0 0.1 0.2 0.5 0.2 0.5 0.4 0.3 0.4 0.1 0.4",
        "text, 0.3, 0.3, 0.4, 0.2, 0.9",
        "0 0,3 0,3 0,4 0,2",
        "0 0.1 0.2 0.5 0.2 0.5 0.4 0.1 0.4\n0 0.5 0.5 0 0",
    ],
)
@pytest.mark.parametrize(("picture", "label"), [("a.PNG", "a.txt"), ("images/train/a.b.png", "labels/train/a.b.txt")])
def test_yolo_files_as_tools_write_them(tmp_path, text, picture, label):
    put(tmp_path / picture), put(tmp_path / label, text)
    assert read_labels(tmp_path, print)[0].boxes == pytest.approx(np.array(BOX))


@pytest.mark.parametrize(
    ("picture", "file", "text"),
    [
        ("a.png", "coco.json", "\ufeff" + coco()),
        ("images/a.png", "result.json", coco({"id": "7", "file_name": "images\\a.png"})),
        ("train2017/a.png", "annotations/instances_train2017.json", coco(annotation={"iscrowd": 0})),
        ("a.png", "shares.json", coco({"width": 200, "height": 100}, {"bbox": [0.1, 0.2, 0.4, 0.2]})),
        ("a.png", "c.json", coco({"width": 400, "height": 200}, {"bbox": [40, 40, 160, 40]})),
    ],
)
def test_coco_files_as_tools_write_them(tmp_path, picture, file, text):
    put(tmp_path / picture)
    assert read_labels(put(tmp_path / file, text), print)[0].boxes == pytest.approx(np.array(BOX))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("a.txt", "\n0 60 30 80 20", "a.txt, line 2.*from 0 to 1"),
        ("a.txt", "0 0.3 nan 0.4 0.2", "line 1"),
        ("a.txt", "0 0.3 0.3", "line 1"),
        ("b.txt", "0 0.3 0.3 0.4 0.2", "no box"),
        ("c.json", "[1", "not a coco file"),
        ("c.json", coco(annotation={"bbox": [1, 2]}), "annotations.0.bbox"),
        ("c.json", coco(annotation={"image_id": 8}), "image_id 8"),
        ("c.json", coco({"width": 100, "height": 200}), "upright it is 200x100"),
        ("c.json", coco({"file_name": "gone.png"}), "no box"),
    ],
)
def test_bad_labels_are_refused_with_the_cause(tmp_path, file, text, message):
    put(tmp_path / "a.png"), put(tmp_path / file, text)
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / file if file.endswith("json") else tmp_path, print)


def test_keypoints_with_no_visibility_are_known_by_the_data_sets_description(tmp_path):
    put(tmp_path / "images/a.png"), put(tmp_path / "labels/a.txt", "0 0.3 0.3 0.4 0.2 0.2 0.3 0.4 0.3")
    put(tmp_path / "data.yaml", "nc: 1\nkpt_shape: [2, 2]\n")
    assert read_labels(tmp_path / "images", print)[0].boxes == pytest.approx(np.array(BOX))
