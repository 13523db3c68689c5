"""From a batch to its reply: store the records, evaluate the rules, judge checkpoints and issue commands."""
