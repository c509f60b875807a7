"""The controller: gathers what agents report, resolves policies for them, and serves the panel."""
