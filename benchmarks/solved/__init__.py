"""The solver for solved output weights, against known optima and against what people use."""
