"""`images duplicates` on edited copies, beside perceptual hashes at the threshold that suits each best in hindsight."""

import argparse
import csv
import resource
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from testbed.edits import in_template, write_copies
from tidewise.cli.images import BACKBONE
from tidewise.vision.duplicates.finding import find_duplicates
from tidewise.vision.pictures import find_pictures, open_picture
from tidewise.vision.text.backdrops import clutter

RECALL = 0.95


def grocery(data, kind):
    folder = data / "images" / "grocery"
    with (folder / "groups.csv").open() as file:
        return [folder / row["path"] for row in csv.DictReader(file) if kind in (row["kind"], None)]


def pairs(labels):
    return sum(count * (count - 1) // 2 for count in Counter(labels).values())


def original(path):
    return int(path.name.split("_")[0])


def ours(paths):
    start_s, wall_s = time.process_time(), time.perf_counter()
    groups = find_duplicates(paths, BACKBONE, print)
    each_ms = (time.process_time() - start_s) / len(paths) * 1000
    right, found = sum(pairs(map(original, group)) for group in groups), sum(pairs([0] * len(g)) for g in groups)
    print(
        f"  Tidewise   precision {right / max(found, 1):.4f} at recall {right / pairs(map(original, paths)):.4f}; "
        f"{time.perf_counter() - wall_s:.0f} s, {each_ms:.0f} CPU-ms a picture, "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB"
    )


def hashes(paths):
    import imagehash

    pictures, labels = list(map(open_picture, paths)), np.array(list(map(original, paths)))
    upper = np.triu_indices(len(paths), 1)
    same = (labels[:, None] == labels)[upper]
    for name, size in ("phash", 8), ("phash", 16), ("dhash", 8), ("dhash", 16):
        bits = np.array([getattr(imagehash, name)(picture, size).hash.ravel() for picture in pictures], np.float32)
        distances = (bits @ (1 - bits.T) + (1 - bits) @ bits.T)[upper].astype(int)
        right, found = np.bincount(distances, same).cumsum(), np.bincount(distances).cumsum()
        precision, recall = right / np.maximum(found, 1), right / same.sum()
        print(
            f"  {name} {size**2:<4} precision {precision[recall >= RECALL].max():.4f} at recall {RECALL}; "
            f"recall {recall[precision >= 0.99].max(initial=0):.4f} at precision 0.99"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=5, help="of the catalogue's edits")
    parser.add_argument("--many", type=int, help="instead: so many made-up pictures, a third in one template")
    options, random = parser.parse_args(), np.random.default_rng(0)
    catalogue = list(map(open_picture, grocery(options.data, "catalogue")))
    folders = [(f"Catalogue, seed {seed}", catalogue, None) for seed in range(options.seeds)]
    folders.append(("Catalogue in one template", map(in_template, catalogue), None))
    photos = random.permutation(grocery(options.data, "photo"))
    folders.append(("Shelf photographs, 40 with copies", map(open_picture, photos), 40))
    if options.many:
        made = (clutter((240, 200), random) for _ in range(options.many))
        folders = [("Made up, 100 with copies", (p if k % 3 else in_template(p) for k, p in enumerate(made)), 100)]
    for seed, (name, pictures, edited) in enumerate(folders):
        with TemporaryDirectory() as scratch:
            write_copies(Path(scratch), pictures, seed, edited)
            paths = find_pictures(Path(scratch))
            print(f"{name}: {len(paths):,} files, {pairs(map(original, paths)):,} true pairs")
            ours(paths)
            if not options.many:
                hashes(paths)


if __name__ == "__main__":
    main()
