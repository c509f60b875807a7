"""What the agent measures: queues, the cost of blocks, and the time that calls take."""
