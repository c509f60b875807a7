"""The demo's wiring."""
