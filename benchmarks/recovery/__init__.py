"""Does a rollback rescue a real training run? See docs/recovery-benchmark.md."""
