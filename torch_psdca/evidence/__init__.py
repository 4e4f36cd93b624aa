"""Chooses the settings of `scale="auto"`: by marginal likelihood, and by held-out rows."""
