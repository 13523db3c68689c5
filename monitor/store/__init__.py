"""The database: its tables, and series as packed columns."""
