"""Markov kernels that move the particles towards exp(−U): the first stage of an epoch."""
