"""Where and when batch jobs run. The live scheduler and the simulator both decide with this."""
