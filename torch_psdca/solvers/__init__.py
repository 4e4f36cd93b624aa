"""An epoch as a function from a state to the next, for each family of neurons."""
