"""The maths behind `Probe`. Only `observations` and `summary` are free of torch; the rest is imported on first use."""
