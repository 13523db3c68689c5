"""The collector: stores what agents send, evaluates rules and decides what to do."""
