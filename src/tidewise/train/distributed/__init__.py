"""Workers: reaching Ray, starting a function on each, and the collectives between them."""
