"""The Langevin samplers on posteriors: the paper's experiments, an exact check, and a timing."""
