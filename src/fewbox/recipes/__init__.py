"""`auto` and each paper's schedule, as plain Python over a run's steps; and the presets."""
