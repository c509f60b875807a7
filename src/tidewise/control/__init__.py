"""Pure feedback laws. Observations and time come in as arguments; there is no I/O and no clock."""
