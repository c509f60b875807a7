"""What the commands read, one module for each kind of input."""
