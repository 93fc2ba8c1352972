"""Class spaces: what a detector's class logits mean."""
