"""Pseudo-labels: the pass that makes them, their thresholds, and which of them are taught."""
