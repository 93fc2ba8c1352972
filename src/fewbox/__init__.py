"""Train an object detector from a few boxes and many images."""
