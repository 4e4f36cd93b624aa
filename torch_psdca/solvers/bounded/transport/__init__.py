"""Transport: a few particles move with equal weights, and the duals follow them."""
