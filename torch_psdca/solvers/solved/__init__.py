"""The solver for neurons with free output weights, which are solved for at every step."""
