"""What a cell means. Both readers follow these rules."""
