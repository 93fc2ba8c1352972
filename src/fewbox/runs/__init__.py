"""The run folder, checkpoints and resume, the budget, metrics and progress."""
