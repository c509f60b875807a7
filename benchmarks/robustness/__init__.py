"""The product past its limits, on malformed input, and under random kills."""
