"""Losses, optimizers, precision and the user's own step, as a job names them."""
