"""A user's own log of interactions, laid out as Complete Journey is, so that the demo runs on it unchanged."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tidewise._errors import InputError
from tidewise.contracts.durable import digest, replacing
from tidewise.data.sql.columns import numbers, seconds
from tidewise.data.sql.table import Table, open_table
from tidewise.demo.journey import LAST_TRAINING_WEEK
from tidewise.train.recommender.ranking import LABEL_WEEKS, SHOWN
from tidewise.train.specs.inference import ITEMS, USERS

WEEKS = 53
REQUIRED = {
    "user": USERS[1:],
    "item": ITEMS[1:],
    "time": ("timestamp", "transaction_timestamp", "datetime", "date", "ts"),
}
OPTIONAL = {
    "value": ("sales_value", "revenue", "spend", "amount", "price"),
    "basket": ("basket_id", "order", "order_id", "session", "session_id"),
    "kind": ("product_type", "subcategory"),
    "category": ("product_category",),
}
LEAST_ROWS = 1000


def prepared(log: Path, out: Path) -> Path:
    """A folder under `out`, named by the log's content, so that one log's models are never taken for another's.

    The "weeks" are 53 periods with about as many rows each, whatever the log's span.
    """
    with open_table(log, REQUIRED, OPTIONAL) as table:
        times_s = seconds(table, "time")
        moments, places, counts = np.unique(times_s, return_inverse=True, return_counts=True)
        weeks = (1 + WEEKS * (counts.cumsum() - counts) // table.rows)[places]
        earlier = weeks[weeks <= LAST_TRAINING_WEEK]
        (users, user_names), (items, item_names) = _ids(table, "user"), _ids(table, "item")
        if (
            table.rows < LEAST_ROWS
            or len(item_names) < SHOWN
            or len(earlier) == table.rows
            or earlier.max() <= LABEL_WEEKS
        ):
            found = f"{table.rows:,} rows, {len(item_names):,} items and {len(moments):,} different times"
            raise InputError(
                f"{log} has {found}; the demo needs {LEAST_ROWS:,} rows and {SHOWN} items, spread over time"
            )
        visits = table.coded("basket").codes if "basket" in table else places
        lines = {
            "household_id": users,
            "product_id": items,
            "basket_id": np.unique(np.stack([users, visits], 1), axis=0, return_inverse=True)[1].ravel(),
            "week": weeks,
            "sales_value": np.maximum(numbers(table, "value"), 0) if "value" in table else np.ones(table.rows),
            "transaction_timestamp": times_s,
        }
        products, firsts = np.unique(items, return_index=True)
        kinds, categories = (
            table.coded(name, allow_empty=True).codes[firsts] if name in table else np.zeros_like(products)
            for name in ("kind", "category")
        )
    if not lines["sales_value"].any():
        raise InputError(f"{log} has no value above 0; leave the column out to count each row as 1")
    folder = out / f"{log.name.split('.')[0]}-{digest(log)[:8]}"
    catalogue = {"product_id": products, "product_type": kinds, "product_category": categories}
    for name, columns in (("transactions", lines), ("products", catalogue)):
        with replacing(folder / f"{name}.parquet") as draft:
            parquet.write_table(pa.table(columns), draft)
    for name, names in (("users", user_names), ("items", item_names)):
        with replacing(folder / f"{name}.parquet") as draft:
            parquet.write_table(pa.table({"name": list(names), "id": list(names.values())}), draft)
    return folder


def _ids(table: Table, column: str) -> tuple[Any, dict[str, int]]:
    """The service's IDs are integers: the log's own if they all are, and otherwise numbers from 0."""
    codes, names = table.coded(column)
    whole = all(name.isascii() and name.isdigit() and len(name) < 19 and name == str(int(name)) for name in names)
    ids = np.array([int(name) for name in names]) if whole else np.arange(len(names))
    return ids[codes], dict(zip(names, ids.tolist(), strict=True))
