"""Which checkpoint is healthy, which to keep, and what to do about an incident. Pure: rows in, decisions out."""
