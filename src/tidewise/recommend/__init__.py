"""The recommender's funnel and its history features, which training and serving share."""
