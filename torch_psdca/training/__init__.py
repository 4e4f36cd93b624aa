"""Everything around the epochs: the run, the fit loop, the λ path and logs."""
