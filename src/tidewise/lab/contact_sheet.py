"""Groups of duplicates as one HTML file, with its thumbnails inline."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

from tidewise.lab.report import write_page
from tidewise.vision.pictures import Warn, open_sized
from tidewise.vision.running import each_readable

SIDE = 160
MAX_SHOWN, MAX_SHOWN_OF_GROUP = 3000, 28  # about 20 MB


def write_contact_sheet(path: Path, folder: Path, groups: Sequence[Sequence[Path]], summary: str, warn: Warn) -> None:
    """The largest groups come first."""

    def figure(picture: Path) -> tuple[str, tuple[int, int], str]:
        thumbnail, size = open_sized(picture, SIDE)
        thumbnail.save(file := io.BytesIO(), "JPEG", quality=80)
        return str(picture.relative_to(folder)), size, base64.b64encode(file.getvalue()).decode()

    shown: list[tuple[int, list[tuple[str, tuple[int, int], str]]]] = []
    room = MAX_SHOWN
    for group in sorted(groups, key=len, reverse=True):
        if room <= 0:
            summary += f" The {len(shown):,} largest are shown; --json lists all."
            break
        shown.append((len(group), [each for _, each in each_readable(figure, group[:MAX_SHOWN_OF_GROUP], warn)]))
        room -= len(shown[-1][1])
    write_page(path, "contact_sheet.html", folder=folder, summary=summary, groups=shown, side=SIDE)
