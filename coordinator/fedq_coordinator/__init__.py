"""Rounds, aggregation and durable state. Holds tensors, never runs a model. Internal to fedq."""
