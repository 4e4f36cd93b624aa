"""The family of neurons with free output weights, which are solved for at every step."""
