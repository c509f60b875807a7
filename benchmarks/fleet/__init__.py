"""Batch jobs on spare capacity."""
