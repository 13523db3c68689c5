"""Real agents against a real collector: reaction time, a large fleet, and memory over a long run."""
