import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.vision.drawings import page
from tidewise.cli import images
from tidewise.contracts.images import TextModel
from tidewise.vision import Detector
from tidewise.vision.text import training
from tidewise.vision.text.boxes import quality
from tidewise.vision.text.canvas import canvas
from tidewise.vision.text.labels import read_labels
from tidewise.vision.text.results import is_result, reading_order
from tidewise.vision.text.training import TextJob, train_detector
from tidewise.vision.workers import Workers

STORED = Path(__file__).parents[1] / "stored"


def test_a_trained_detector_finds_unseen_lines_and_writes_them_out(tidewise, text_model, tmp_path):
    (tmp_path / "ads" / "deep").mkdir(parents=True)
    true = {}
    for number in range(8):
        picture, boxes = page(100 + number)
        picture = picture.resize((288, 240), Image.BICUBIC).rotate(90, expand=True)
        picture.getexif()[0x0112] = 6
        picture.save(name := f"ads/deep/{number}.JPG", exif=picture.getexif(), quality=95)
        true[name] = 3 * boxes
    Path("ads/broken.png").write_text("no")
    for _ in range(2):  # the second run replaces the first's results, and does not search them
        status, out, error = tidewise("images", "text", "ads", "--model", text_model, "--out", "ads/found", "--json")
        assert status == 0 and "Skipped ads/broken.png" in error
    found = json.loads(out)
    assert found == json.loads(Path("ads/found/boxes.json").read_text())
    boxes = {each["path"]: np.reshape([line["box"] for line in each["lines"]], (-1, 4)) for each in found["pictures"]}
    assert boxes.keys() == true.keys() and quality((boxes[name], true[name]) for name in true).f1 > 0.8
    first, (x0, y0, x1, y1) = found["pictures"][0], found["pictures"][0]["lines"][0]["box"]
    assert Image.open(f"ads/found/{first['annotated']}").size == (first["width"], first["height"]) == (288, 240)
    assert Image.open(f"ads/found/{first['lines'][0]['crop']}").size == pytest.approx((x1 - x0, y1 - y0), abs=24)
    assert sorted(path.name for path in Path("ads/found").glob("[!.]*")) == ["annotated", "boxes.json", "crops"]


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (200, 200)])
def test_a_blank_picture_has_no_text(text_model, size):
    boxes, scores = Detector(text_model).find(Image.new("L", size, 255))
    assert boxes.shape == (0, 4) and scores.shape == (0,)


def test_with_no_model_one_learns_from_rendered_text_once(tidewise, pages, cache, monkeypatch):
    monkeypatch.setattr(training, "TextJob", lambda out: TextJob(out, steps=14, side=96))
    first, second = (tidewise("images", "text", pages) for _ in range(2))
    assert first[0] == 0 and "minutes" in first[2] and "Step 12 of 14: about" in first[2]
    assert second == (0, first[1], "") and (cache / images.RENDERED / "manifest.json").is_file()


def test_stopped_training_goes_on_from_its_checkpoint(pages, tmp_path, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "CHECKPOINT_STEPS", 5)
    job, notes = TextJob(tmp_path / "model", read_labels(pages / "coco.json", print)[:3], 13, 32), []
    with pytest.raises(KeyboardInterrupt):
        train_detector(job, Workers(note=stop))
    assert [path.name for path in job.out.iterdir()] == ["checkpoint.safetensors"]
    assert training._resume(TextJob(job.out, job.labelled[:2], 13, 32), None) == 0
    train_detector(job, Workers(note=notes.append))
    assert notes == ["Going on from the checkpoint at step 10"] and not (job.out / "checkpoint.safetensors").exists()


def test_boxes_follow_their_pictures_onto_the_canvas():
    def source(random, _):
        picture, (x, y) = Image.new("RGB", (70, 110), "white"), random.integers(30, size=2).tolist()
        picture.paste("black", box := (x, y, x + 40, y + 12))
        return picture, np.array([box], float)

    pixels, boxes = canvas(source, 192, np.random.default_rng(0))
    assert len(boxes) >= 4 and all(pixels[y0:y1, x0:x1].max() < 70 for x0, y0, x1, y1 in boxes.astype(int))


def test_lines_come_in_reading_order():
    assert reading_order(np.array([[0, 30, 9, 40], [50, 0, 60, 10], [0, 2, 9, 12]])) == [2, 1, 0]


def test_nothing_of_the_users_is_overwritten(tidewise, pages, text_model, search_model):
    Path("mine/crops").mkdir(parents=True)
    Path("mine/crops/a.png").touch()
    status, _, error = tidewise("images", "text", pages, "--model", text_model, "--out", "mine")
    assert status == 2 and "mine/crops/a.png would be lost" in error
    status, _, error = tidewise("images", "train", "text", "--out", search_model)
    assert status == 2 and "holds something else" in error


@pytest.mark.parametrize("recorded", [True, False])
def test_a_rerun_replaces_only_its_own_results(tidewise, pages, text_model, tmp_path, recorded):
    def run(folder):
        return tidewise("images", "text", folder, "--model", text_model, "--out", tmp_path / "out")

    (broken := tmp_path / "broken").mkdir()
    (broken / "a.jpg").write_bytes(b"not a picture")
    assert run(pages)[0] == 0
    if not recorded:
        (tmp_path / "out" / ".written.json").unlink()
    boxes = (tmp_path / "out" / "boxes.json").read_bytes()
    assert run(broken)[0] == 2 and (tmp_path / "out" / "boxes.json").read_bytes() == boxes
    assert run(pages)[0] == 0
    for name in ("crops/notes.txt", "boxes.json"):
        (tmp_path / "out" / name).write_bytes(boxes + b" ")
        status, _, error = run(pages)
        assert status == 2 and name in error and (tmp_path / "out" / name).read_bytes() == boxes + b" "
        (tmp_path / "out" / name).unlink()


def test_a_replaced_image_model_can_be_put_back(tidewise, text_model, tmp_path):
    first = TextModel.load(out := shutil.copytree(text_model, tmp_path / "model"))
    TextModel.publish(out, b"another graph", side=64, threshold=0.5)
    assert tidewise("restore", out)[0] == 0 and TextModel.load(out) == first and first.graph.checked(out)


def test_a_wrong_or_damaged_model_is_refused(tidewise, pages, text_model, search_model):
    next(Path(shutil.copytree(text_model, "cut")).glob("*.onnx")).write_bytes(b"cut")
    for model, message in ("cut", "missing or damaged"), (pages, "is not a model"), (search_model, "tidewise.text"):
        status, _, error = tidewise("images", "text", pages, "--model", model)
        assert status == 2 and message in error


def test_the_stored_examples_open():
    boxes, scores = Detector(STORED / "text").find(Image.new("RGB", (128, 128), "white"))
    assert boxes.tolist() == [[8, 16, 80, 40]] and scores.tolist() == [1]
    assert is_result(STORED / "boxes" / "boxes.json")


def test_pictures_with_the_longest_names_are_all_annotated(tidewise, tmp_path):
    (folder := tmp_path / "ads").mkdir()
    for last in "ab":
        page(0)[0].save(folder / f"{'é' * 124}{last}.png")
    assert tidewise("images", "text", folder, "--model", STORED / "text", "--out", tmp_path / "out")[0] == 0
    pictures = json.loads((tmp_path / "out/boxes.json").read_text())["pictures"]
    assert len({(tmp_path / "out" / each["annotated"]).resolve(strict=True) for each in pictures}) == 2
