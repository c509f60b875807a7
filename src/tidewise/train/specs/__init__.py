"""Working out a spec from a log."""
