"""A trained model: its file, and all that is done with it."""
