"""A transformer ranker, in one process or split over a mesh of them."""
