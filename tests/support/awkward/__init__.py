"""Awkward models composed at random, and the plain PyTorch that they are compared with."""
