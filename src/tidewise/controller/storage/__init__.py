"""The database: its schema and migrations, the leader's lease, history and snapshots."""
