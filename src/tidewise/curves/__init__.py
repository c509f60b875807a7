"""What tiers earn and cost: profiling a function, learning curves from features, and reading them."""
