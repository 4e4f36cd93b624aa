"""The phase that trains on mini-batches, watches held-out rows, and ends in one exact solve."""
