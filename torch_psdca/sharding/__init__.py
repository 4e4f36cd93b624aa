"""Shards the particles over the ranks of a `torch.distributed` process group.

Every rank holds the data, the duals and all the weights, and its own particles with their features.
The solver sees features whose products run over all ranks, so it reads as it does in one process.
"""
