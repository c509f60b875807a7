"""A job on Ray whose workers and shards may die, move, come and go.

The workers that learn together are a numbered *generation*. Any change ends one and starts the next, from the state
that is left: `supervisor` does that, `placement` says what should run where, and `worker` and `shard` are the tasks.
"""
