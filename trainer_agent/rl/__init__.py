"""The RL trainer. `config.load_config` and `loop.train` are the way in; see docs/trainer.md."""
