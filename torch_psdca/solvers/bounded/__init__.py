"""The solvers for bounded neurons: the paper's re-weighting, and transport."""
