"""The solver and the capacity forecast."""
