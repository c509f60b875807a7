"""Training the recommender: retrieval, rankers, and the curves over their settings."""
