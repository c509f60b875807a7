"""Writing a trained model to its folder, and judging what was written."""
