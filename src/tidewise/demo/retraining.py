"""The demo's training job: learn the weeks that have come in since, then point the service at the result."""

import os
import sys
from pathlib import Path

from tidewise.demo import journey
from tidewise.train.recommender.ranking import refresh_bundle


def main(data: Path, last_week: int, trained: Path, served: Path) -> None:
    """`served` is a link to a bundle. Renaming another over it is what the service sees as a new model."""
    fresh, link = (served.with_name(f"{name}-{os.getpid()}") for name in ("retrained", "link"))
    refresh_bundle(*journey.earlier_weeks(data, last_week), trained, fresh)
    link.symlink_to(fresh)
    link.replace(served)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4]))
