"""One file for each paper: from a batch and a teacher to losses."""
