"""The guest in a user's process: knobs, adapters, metrics and the decision log."""
