"""Other people's trainers and trackers. Each module imports only the framework that it is for."""
