"""Chooses the settings of `scale="auto"` by the evidence: the marginal likelihood of the rows."""
