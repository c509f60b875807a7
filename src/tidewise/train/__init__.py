"""Training for the ranking service's models."""
