"""The embedding table, and the parameter server that shards it."""
