"""From samples to batches: decoding, augmentation and caches."""
