"""Same-product search with VLAD, NetVLAD and NeXtVLAD."""
