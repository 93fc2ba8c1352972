"""Boxes, batches, drawing, hardware, ranks, errors and files: what every other folder uses."""
