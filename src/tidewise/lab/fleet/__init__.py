"""The fleet on a simulated clock, and the tables that show a real one."""
