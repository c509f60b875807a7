"""Training on the data of several parties, each of which reads only its own."""
