"""Launch state, the scheduler, vector clocks and simulated numbers."""
