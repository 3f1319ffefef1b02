"""Differential privacy: accounting, randomness, ledgers, and what cannot be made private."""
