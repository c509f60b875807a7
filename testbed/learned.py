"""How often training learned each row, read from its last checkpoint."""

from tidewise.contracts.arrays import read_arrays
from tidewise.contracts.checkpoint import checkpoints, table_files


def learned_counts(out):
    """Adam counts each ID's own steps, so an ID that only one row has tells how often that row was learned."""
    tables = [read_arrays(file) for file in table_files(checkpoints(out)[-1])]
    return {key: steps for table in tables for key, steps in zip(table["keys"], table["state"][:, -1], strict=True)}
