"""Getting records to the collector exactly once, without ever holding up the trainer."""
