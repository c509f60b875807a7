"""Logs, checkpoints and models in an object store. Each machine works on a mirror of them on its own disk."""
