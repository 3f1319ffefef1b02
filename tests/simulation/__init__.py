"""The real coordinator and workers, on a virtual clock and a network that fails on schedule."""
