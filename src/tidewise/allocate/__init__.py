"""Pure optimisation: plans under a budget, and curves of value and cost."""
