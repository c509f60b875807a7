"""Running one command on what a service leaves idle. Linux only."""
