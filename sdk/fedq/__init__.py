"""Federated learning for PyTorch over RabbitMQ. The public interface is the `fedq` command."""

from importlib.metadata import version

__version__ = version("fedq")
__all__ = ["__version__"]
