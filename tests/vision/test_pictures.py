import os

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from tests.vision.drawings import scene
from tidewise.vision.pictures import UnreadableError, find_pictures, open_picture, open_sized


def distance(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


@pytest.mark.parametrize(
    ("mode", "name"),
    [("CMYK", "a.JPG"), ("CMYK", "a.tif"), ("P", "a.gif"), ("RGBA", "a.png"), ("RGB", "a.webp"), ("RGB", "a.bmp")],
)
def test_every_mode_gives_the_same_picture(tmp_path, mode, name):
    picture = scene(0)
    (picture.quantize() if mode == "P" else picture.convert(mode)).save(tmp_path / name)
    assert distance(open_picture(*find_pictures(tmp_path)), picture) < 7


def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path):
    grey = scene(0).convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert distance(open_picture(tmp_path / "a.png"), grey.convert("RGB")) == 0


@pytest.mark.parametrize(("ink", "behind"), [("red", 255), ("white", 0)])
def test_what_is_transparent_becomes_a_background_that_shows_the_rest(tmp_path, ink, behind):
    picture = Image.new("RGBA", (40, 40), (9, 99, 9, 0))
    ImageDraw.Draw(picture).ellipse((10, 10, 30, 30), ink)
    picture.save(tmp_path / "a.png")
    assert open_picture(tmp_path / "a.png").getpixel((0, 0)) == (behind,) * 3


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_a_picture_is_turned_upright(tmp_path, orientation, name):
    picture = scene(0)
    picture.getexif()[0x0112] = orientation
    picture.save(tmp_path / name, exif=picture.getexif())
    upright, (small, size) = ImageOps.exif_transpose(picture), open_sized(tmp_path / name, 60)
    assert size == upright.size and max(small.size) == 60 and distance(small, upright.resize(small.size)) < 4


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_cannot_be_read_is_named_with_the_cause(tmp_path):
    scene(0).save(tmp_path / "cut.jpg")
    os.truncate(tmp_path / "cut.jpg", 2000)
    Image.new("1", (10_000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "script.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    os.mkfifo(tmp_path / "pipe.png")
    causes = {
        "cut.jpg": "truncated",
        "huge.png": "80,000,000 pixels",
        "script.png": "not a picture",
        "pipe.png": "file",
    }
    for name, cause in causes.items():
        with pytest.raises(UnreadableError, match=f"{name}: .*{cause}"):
            open_picture(tmp_path / name)


def test_hidden_files_and_loops_are_passed_over(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    for name in ("deep/a.JPEG", "._a.jpg", "notes.txt"):
        (tmp_path / name).touch()
    assert find_pictures(tmp_path) == [tmp_path / "deep" / "a.JPEG"]
