"""Versioned formats that one part of Tidewise writes and another reads."""
