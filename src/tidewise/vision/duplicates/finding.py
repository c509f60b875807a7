"""Grouping a folder's copies: neighbours by descriptor, aligned by local features, and judged on their pixels."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image

from tidewise.contracts.arrays import Array
from tidewise.vision.duplicates.alignment import WHOLE, guesses, refined
from tidewise.vision.duplicates.candidates import neighbours, views_of
from tidewise.vision.duplicates.differences import LUMA
from tidewise.vision.duplicates.grouping import groups_of
from tidewise.vision.duplicates.verdict import FLAT_LEVELS, Verdict, View, judge, same_as_they_are
from tidewise.vision.local import FEATURES, WHITENED_PICTURES, backbone_graph, squared, whitening_of
from tidewise.vision.pictures import Warn, open_picture, open_sized
from tidewise.vision.running import Graph, Progress, each_readable
from tidewise.vision.scratch import scratch_array

SIDE, THUMBNAIL, CLOSE_SIDE = 176, 64, 512
OPEN_PICTURES = 256
LEAST_AGREED, SURELY_AGREED = 0.45, 0.8
LEAST_CORRELATION = 0.4  # for pictures whose features suggest nothing to be tried as they lie
SEARCHES = 4


class Gallery:
    """What is kept of each readable picture, about 20 KB, in scratch files."""

    def __init__(self, paths: Sequence[Path], backbone: str, warn: Warn, progress: Progress) -> None:
        graph = Graph(backbone_graph(backbone), FEATURES)

        def look(path: Path) -> tuple[tuple[int, int], Array, Array]:
            picture, size = open_sized(path, 2 * SIDE)
            return size, squared(picture, THUMBNAIL), graph(squared(picture, SIDE))[0]

        shuffled = [paths[place] for place in np.random.default_rng(0).permutation(len(paths))]
        read = each_readable(look, shuffled, warn)
        first = list(islice(read, WHITENED_PICTURES))
        self.paths: list[Path] = []
        self._sizes: list[tuple[int, int]] = []
        self._opened = lru_cache(OPEN_PICTURES)(lambda picture: open_picture(self.paths[picture], CLOSE_SIDE))
        if not first:
            return
        sample = np.stack([features for _, (_, _, features) in first])
        mean, axes = whitening_of(sample)
        self._thumbnails = scratch_array((len(paths), THUMBNAIL, THUMBNAIL, 3), np.uint8)
        self.features = scratch_array((len(paths), sample.shape[1] * sample.shape[2], axes.shape[1]), np.uint8)
        self.features = self.features.view(np.int8)
        for row, (path, (size, thumbnail, features)) in enumerate(chain(first, read)):
            white = (features.reshape(-1, len(mean)) - mean) @ axes
            self.features[row] = (127 * white / (np.linalg.norm(white, axis=1, keepdims=True) + 1e-6)).round()
            self._thumbnails[row] = thumbnail
            self.paths.append(path)
            self._sizes.append(size)
            progress("Reading pictures", row + 1, len(paths))
        self.features = self.features[: len(self.paths)]

    def verdict(self, pair: tuple[int, int]) -> Verdict:
        """Thumbnails settle most pairs. The files are opened again only for those that may be copies."""
        small = self._small(pair[0]), self._small(pair[1])
        apart = np.abs(self._thumbnails[pair[0]].astype(np.int16) - self._thumbnails[pair[1]]).mean()
        if apart <= FLAT_LEVELS and same_as_they_are(*small) and same_as_they_are(*self._close(pair)):
            return Verdict.COPIES
        verdicts = set()
        for placing in self._placings(*pair):
            verdict = judge(*small, placing)
            if verdict in (Verdict.COPIES, Verdict.UNCLEAR):
                verdict = judge(*self._close(pair), placing)
            if verdict is Verdict.COPIES:
                return verdict
            verdicts.add(verdict)
        return next((each for each in (Verdict.UNCLEAR, Verdict.LOOK_ALIKES) if each in verdicts), Verdict.UNRELATED)

    def _small(self, picture: int) -> View:
        return View(Image.fromarray(self._thumbnails[picture]), self._sizes[picture])

    def _close(self, pair: tuple[int, int]) -> tuple[View, View]:
        one, other = (View(self._opened(each), self._sizes[each]) for each in pair)
        return one, other

    def _placings(self, one: int, other: int) -> list[Array]:
        """Those that fit well enough to be judged, best first."""
        these, those = (_pyramid(self._thumbnails[each]) for each in (one, other))
        found: list[tuple[Array, float]] = []
        starts = list(guesses(self.features[one] / np.float32(127), self.features[other] / np.float32(127)))
        a, b = (levels[0].ravel() - levels[0].mean() for levels in (these, those))
        for start in [*starts, WHOLE] if starts or a @ b > LEAST_CORRELATION * np.sqrt((a @ a) * (b @ b)) else []:
            if any(np.abs(start - known).max() < 0.03 for known, _ in found):
                continue
            placing, agreed = refined(these[1], those[1], start, 12.0)
            if agreed < SURELY_AGREED:  # the smallest size reaches further, but may lose a good start
                wider = refined(these[1], those[1], refined(these[0], those[0], start, 24.0)[0], 12.0)
                placing, agreed = wider if wider[1] > agreed else (placing, agreed)
            if agreed >= LEAST_AGREED:
                placing, agreed = refined(these[2], those[2], placing, 8.0)
            if agreed >= LEAST_AGREED and all(np.abs(placing[:4] - known).max() > 0.01 for known, _ in found):
                found.append((placing[:4], agreed))
        return [placing for placing, _ in sorted(found, key=lambda each: -each[1])]


def find_duplicates(
    paths: Sequence[Path], backbone: str, warn: Warn, progress: Progress = lambda *_: None
) -> list[list[Path]]:
    """Groups of two or more, sorted by path."""
    if not paths or len((gallery := Gallery(paths, backbone, warn, progress)).paths) < 2:
        return []
    views, verdicts = views_of(gallery.features), dict[tuple[int, int], Verdict]()
    groups = [[picture] for picture in range(len(gallery.paths))]
    for search in range(SEARCHES):
        # Many copies of one picture fill each other's lists of neighbours, so later searches take one of each group.
        among = np.array([group[search % len(group)] for group in groups])
        pairs = sorted(neighbours(views, among) - verdicts.keys())
        for done, (pair, verdict) in enumerate(each_readable(gallery.verdict, pairs, warn), 1):
            verdicts[pair] = verdict
            progress("Comparing neighbours", done, len(pairs))
        before, groups = len(groups), groups_of(len(gallery.paths), verdicts)
        if len(groups) in (before, 1):
            break
    return sorted(sorted(gallery.paths[picture] for picture in group) for group in groups if len(group) > 1)


def _pyramid(thumbnail: Array) -> list[Array]:
    """Grey, at a quarter, a half and the whole of the size."""
    levels = [thumbnail.astype(np.float32) @ LUMA]
    for _ in range(2):
        rows = levels[0][::2] + levels[0][1::2]
        levels.insert(0, (rows[:, ::2] + rows[:, 1::2]) / 4)
    return levels
