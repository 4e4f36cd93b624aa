"""The family of bounded neurons: the paper's re-weighting, and transport."""
