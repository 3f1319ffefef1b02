"""Drivers that run one workload on fedq and on its peers, and measure all in the same way."""
