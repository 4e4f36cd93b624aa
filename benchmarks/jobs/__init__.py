"""Jobs on tables beyond shuffled rows with a real target, each beside its rival."""
