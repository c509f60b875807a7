"""Duplicates, product search and the text detector."""
