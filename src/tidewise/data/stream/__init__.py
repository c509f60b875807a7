"""The reader for training and scoring: a block at a time, from a log of any size that may still be growing."""
