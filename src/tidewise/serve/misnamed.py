"""Finding a JSON field that stands in the place of one of a model's columns, which would be scored as empty."""

from collections import Counter
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice

from tidewise._errors import InputError
from tidewise.contracts.model import Bundle

NEVER_FEATURES = ("request_id", "trace_id")
MAX_UNKNOWN = 256  # fields that are followed; the first one is enough to refuse a column that no row has
MAX_PAIRS = 4096  # of a field and a column, compared
SHOWN, SHOWN_CHARACTERS = 5, 60
ALIKE = 0.75  # `prize` for `price`, or `stie` for `site`


def folded(key: str) -> str:
    """A name as readers match it."""
    return key.strip().casefold()


def harmless_fields(bundle: Bundle) -> set[str]:
    """Fields that are known not to be a column under another name."""
    return {
        *bundle.spec.columns,
        *NEVER_FEATURES,
        *(folded(name) for name in (*bundle.spec.target_columns, bundle.joined_by) if name),
    }


class FieldCounts:
    """Which of the `needed` columns, and which unknown fields, the rows of one request or one log have.

    Every row has the `shared` keys too.
    """

    def __init__(self, needed: Iterable[str], harmless: Collection[str], shared: Iterable[str] = ()) -> None:
        everywhere = dict.fromkeys(map(folded, shared))
        self._columns = list(needed)
        self._needed = dict.fromkeys(column for column in self._columns if column not in everywhere)
        self._harmless, self._rows, self._has_fields = {*harmless, *self._columns}, 0, bool(everywhere)
        self._inside: dict[str, list[str]] = {}  # an object that is null stands for all of its columns
        for column in self._columns:
            for parent in (column[:at] for at, sign in enumerate(column) if sign == "."):
                self._inside.setdefault(parent, []).append(column)
        self._harmless.update(self._inside)
        self._known, self._unknown = Counter[str](), Counter[str]()
        self._beside: dict[str, set[str]] = {}  # the columns that share a row with each unknown field
        self._shared_unknown = list(islice(filter(self._is_unknown, everywhere), MAX_UNKNOWN))

    def add(self, keys: Iterable[str], rows: int = 1) -> None:
        """Count so many rows with these keys."""
        names = dict.fromkeys(map(folded, keys))
        known = {name for key in names for name in (key, *self._inside.get(key, ())) if name in self._needed}
        self._rows, self._has_fields = self._rows + rows, self._has_fields or bool(names)
        self._known.update(dict.fromkeys(known, rows))
        for name in names:
            if self._is_unknown(name) and (name in self._unknown or len(self._unknown) < MAX_UNKNOWN):
                self._unknown[name] += rows
                self._beside.setdefault(name, set()).update(known)

    def check(self, where: str, outside: Iterable[str] = ()) -> None:
        """`outside` are fields that came with the rows, but are in none of them."""
        absent = [column for column in self._needed if not self._known[column]]
        unknown = dict.fromkeys([*self._unknown, *self._shared_unknown])
        if not self._rows:
            return
        if absent and absent == self._columns and self._has_fields:
            found = f"; it has {_listed(unknown, 30)}" if unknown else ""
            raise InputError(f"{where} has none of the model's columns: {_listed(absent, 30)}{found}")
        if absent and unknown:
            alike = (([field], [column]) for column in absent[:SHOWN] for field in unknown if _alike(field, column))
            raise _misnamed(where, *next(alike, (unknown, absent)))
        if absent and (strays := [name for name in map(folded, outside) if name in absent or self._is_unknown(name)]):
            raise InputError(
                f"{where} has {_listed(strays)} outside its rows, and no row has {_listed(absent)};"
                ' put what the rows have in common in "shared"'
            )
        # Two rare fields may never meet by chance. So they must also be alike, or every row must have one of them.
        apart = ((field, name) for field in self._unknown for name in self._needed if name not in self._beside[field])
        for field, column in islice(apart, MAX_PAIRS):
            if self._known[column] + self._unknown[field] == self._rows or _alike(field, column):
                raise _misnamed(where, [field], [column])

    def _is_unknown(self, name: str) -> bool:
        return name not in self._harmless and not name.startswith("_")


def _alike(field: str, column: str) -> bool:
    short, long = sorted((field, column), key=len)
    if long.startswith(short) or long.endswith(short):
        return True
    return bool(get_close_matches(field[:SHOWN_CHARACTERS], [column[:SHOWN_CHARACTERS]], 1, ALIKE))


def _misnamed(where: str, fields: Collection[str], columns: Collection[str]) -> InputError:
    return InputError(
        f"{where} has {_listed(fields)}, which the model does not know, where its {_listed(columns)} is missing;"
        " use the model's name, or if the column is meant to be empty, give it as null"
    )


def _listed(names: Collection[str], most: int = SHOWN) -> str:
    shown = ", ".join(repr(name[:SHOWN_CHARACTERS]) for name in islice(names, most))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
