"""Runs in every Python process that a test starts. Garbage collection is a sixth of the time to import the trainer."""

import gc

gc.set_threshold(200_000)
