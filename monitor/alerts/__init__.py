"""Telling people and other systems: Prometheus metrics, notifications, and alerts that come back as commands."""
