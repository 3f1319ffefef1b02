"""Gradients and scores by record, clipped and noised."""
