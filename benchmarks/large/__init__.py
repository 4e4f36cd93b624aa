"""Many rows: the defaults beside their rivals, and how their cost grows."""
