"""What a strategy of your own is written against. docs/custom-strategy.md has the recipe."""

from fedq_common.strategies.base import Client, Server, Strategy, Updates
from fedq_common.tensors import Tensors
from fedq_common.updates.compression import with_error_feedback

__all__ = ["Client", "Server", "Strategy", "Tensors", "Updates", "with_error_feedback"]
