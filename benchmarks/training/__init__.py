"""Training and scoring rankers: speed, accuracy and recovery."""
