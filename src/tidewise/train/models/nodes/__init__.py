"""Models of a graph's nodes: PageRank, DeepWalk and GraphSAGE."""
