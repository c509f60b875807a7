"""The training loops, with their checkpoints and early stopping."""
