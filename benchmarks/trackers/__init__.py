"""Steadyrun beside the experiment trackers that scripts/install-trackers installs."""
