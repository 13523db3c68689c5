"""Other frameworks' log files: reading them, running the rules over them, and sending them to a collector."""
