"""Data sets, their file formats and images. Only the views and streams import torch."""
