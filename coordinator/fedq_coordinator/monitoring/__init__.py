"""Seeing what a coordinator does. Nothing here imports torch, so it can answer while that loads."""
