"""Checkpoints, rollbacks and remedies, agreed across ranks."""
