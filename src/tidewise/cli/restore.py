from pathlib import Path
from typing import Annotated

from typer import Argument

from tidewise.cli.terminal import needing, say


def restore(
    folder: Annotated[Path, Argument(help="A model's folder, as given to --out.")],
    name: Annotated[str | None, Argument(help="A folder in its previous/.", show_default="the last one")] = None,
) -> None:
    """Put back a model that a later run replaced. A service that serves the folder swaps it in."""
    from tidewise.cli.stores import stored_model
    from tidewise.contracts import previous

    with needing("serve"), stored_model(folder) as local:
        restored = previous.restore(local, name)
    say(f"Restored {restored}. The model that it replaced is kept there too.")
