"""The controller: its reaction, scale, faults, rollouts and alerts."""
