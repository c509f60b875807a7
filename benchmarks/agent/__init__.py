"""The agent under load: alone, in chains, and simulated."""
