"""Arrays and data frames as tensors, and the encoding of their columns."""
