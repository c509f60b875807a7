"""What leaves the process: metrics, traces, the decision log, and reports to the controller."""
