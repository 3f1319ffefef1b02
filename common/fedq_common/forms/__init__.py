"""Models as workers receive them. This file imports nothing, so `policy` needs no torch."""
