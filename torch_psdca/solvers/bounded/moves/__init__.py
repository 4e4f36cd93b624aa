"""Markov kernels that move particles towards exp(−U)."""
