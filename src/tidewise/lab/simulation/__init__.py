"""A seeded discrete-event simulation of call chains, in which every replica runs the real agent."""
