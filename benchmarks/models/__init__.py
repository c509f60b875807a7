"""Trees, graphs, federation, tuning and the transformer's mesh."""
