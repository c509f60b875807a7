"""From a log to batches, in an order that a resumed run can repeat."""
