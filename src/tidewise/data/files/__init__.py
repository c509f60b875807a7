"""Which files are data, how each is laid out, and how it is known again."""
