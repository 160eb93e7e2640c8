"""A run's folder, its checkpoints, and the replay's files and chunks."""
