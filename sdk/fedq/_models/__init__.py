"""Choosing the form in which a model travels, and proving that it arrives unchanged."""
