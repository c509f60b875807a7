"""The model that is being served, and its replacement when the folder holds a newer one."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tidewise.contracts.bundle import MANIFEST
from tidewise.contracts.model import Bundle
from tidewise.features.pooling import Tokens
from tidewise.features.scorer import Scorer
from tidewise.tables.blocks import RequestBlock
from tidewise.tables.parsing import Parser

RETRY_S = 30.0  # for a refused bundle whose files have not changed since


class Model(NamedTuple):
    parser: Parser
    scorer: Scorer

    def tokens(self, objects: list[object]) -> Tokens:
        return self.scorer.transform(self.parser(RequestBlock.of(objects), np.arange(len(objects))))


class Current:
    """A request keeps the `model` that it started with. A new one is checked and warmed before it takes its place."""

    def __init__(self, folder: Path, float32: bool, say: Callable[[str], None]) -> None:
        self._folder, self._float32, self._say = folder, float32, say
        self._seen, self._tried_s = self._listing(), 0.0
        self.model = self._load(Bundle.load(folder), None)
        self.swaps = self.refusals = 0
        self.refused: str | None = None

    def refresh(self) -> None:
        listing = self._listing()
        if listing == self._seen and not (self.refused and time.monotonic() - self._tried_s > RETRY_S):
            return
        self._seen, self._tried_s = listing, time.monotonic()
        try:
            if (bundle := Bundle.load(self._folder)) != self.model.scorer.bundle:
                self.model = self._load(bundle, self.model.scorer)
                self.swaps += 1
                self._say(f"Now serving {bundle.model} after {bundle.rows_learned:,} rows")
            self.refused = None
        except Exception as error:  # whatever is wrong with the new one, the old one must go on
            if self.refused != str(error):
                self.refusals += 1
                self._say(f"Keeping the model that is being served: {error}")
            self.refused = str(error)

    def _load(self, bundle: Bundle, earlier: Scorer | None) -> Model:
        model = Model(Parser(bundle.spec, labelled=False), Scorer(self._folder, bundle, self._float32, earlier=earlier))
        model.scorer(model.tokens([{}, {}]))  # kernels load on first use; let no request pay for that
        return model

    def _listing(self) -> set[tuple[str, int, int, int]]:
        """A copy may bring the manifest before its files, so a change to any of them is a reason to look again."""
        try:
            files = [self._folder / MANIFEST, *self._folder.glob("[!.]*-*.*")]
            return {(file.name, (stat := file.stat()).st_ino, stat.st_size, stat.st_ctime_ns) for file in files}
        except OSError:
            return set()
