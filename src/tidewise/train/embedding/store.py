"""Where a trainer keeps its embeddings: a table in its own process, or a client of the parameter server."""

from pathlib import Path
from typing import Any, Protocol

from numpy.typing import ArrayLike

from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import table_file, table_files
from tidewise.contracts.stores import mirror
from tidewise.train.embedding.sharing import CAN_SHARE, SharedTable
from tidewise.train.embedding.table import Table


class EmbeddingStore(Protocol):
    dim: int

    def pull(self, ids: ArrayLike) -> Array: ...
    def peek(self, ids: ArrayLike) -> Array: ...
    def push(self, ids: ArrayLike, grads: ArrayLike) -> None: ...
    def prefetch(self, ids: ArrayLike) -> None: ...
    def flush(self) -> None: ...
    def save(self, folder: Path) -> None: ...
    def load(self, folder: Path) -> None: ...
    def _save_changes(self, folder: Path, everything: bool = False) -> None: ...


class LocalStore:
    """One shard's table, with its part in the folders that all shards write together."""

    def __init__(self, options: dict[str, Any], shard: int = 0, shards: int = 1, shared: bool = False) -> None:
        if options.get("max_bytes"):
            options = {**options, "max_bytes": options["max_bytes"] // shards}
        self.table = SharedTable(**options) if shared and CAN_SHARE else Table(**options)
        self._shard, self._shards = shard, shards
        self.dim, self.pull, self.peek, self.push = self.table.dim, self.table.pull, self.table.peek, self.table.push

    def file_in(self, folder: Path) -> Path:
        return folder / table_file(self._shard)

    def layout(self) -> bytes:
        """Empty unless the table is shared."""
        return self.table.layout() if isinstance(self.table, SharedTable) else b""

    def prefetch(self, ids: ArrayLike) -> None:
        """There is no delay to hide."""

    def flush(self) -> None:
        """No push is ever under way."""

    def save(self, folder: Path) -> None:
        self.table.save(self.file_in(folder))

    def load(self, folder: Path) -> None:
        mirror.pull(folder)
        for file in table_files(folder):
            self.table.load(file, self._shard, self._shards)

    def _save_changes(self, folder: Path, everything: bool = False) -> None:
        self.table._save_changes(self.file_in(folder), everything)
