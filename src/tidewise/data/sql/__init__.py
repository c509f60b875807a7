"""The reader for a file that is queried as a whole, in DuckDB. It needs only the base install."""
