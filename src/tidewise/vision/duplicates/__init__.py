"""Finding edited copies of a picture."""
