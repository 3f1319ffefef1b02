"""Losses, optimizers and precision, as a job names them."""
