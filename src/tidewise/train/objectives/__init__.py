"""Losses and their gradients. Every learner, on NumPy or on PyTorch, uses these."""
