"""Traffic replay and HTML reports."""
