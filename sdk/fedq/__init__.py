"""Federated learning for PyTorch over RabbitMQ. Start with `fedq.connect()`."""

import importlib.metadata as _metadata
import typing as _typing

from fedq._api.optimizers import SGD, Adam, AdamW
from fedq_common.errors import (
    FedqError,
    InUse,
    InvalidInput,
    NotAllowed,
    NotFound,
    OverBudget,
    RunFailed,
    RunStopped,
    TimedOut,
    Unreachable,
)

__version__ = _metadata.version("fedq")
__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Connection",
    "FedAdagrad",
    "FedAdam",
    "FedAvgG",
    "FedAvgM",
    "FedAvgU",
    "FedAvgW",
    "FedBuff",
    "FedNova",
    "FedProx",
    "FedScr",
    "FedStc",
    "FedYogi",
    "FedqError",
    "InUse",
    "InvalidInput",
    "Median",
    "Metric",
    "NotAllowed",
    "NotFound",
    "OverBudget",
    "Reference",
    "RemoteDataset",
    "RemoteLearner",
    "RemoteTensor",
    "Run",
    "RunFailed",
    "RunStopped",
    "Scaffold",
    "TensorDataset",
    "TimedOut",
    "TrimmedMean",
    "Unreachable",
    "__version__",
    "connect",
    "load",
]

if _typing.TYPE_CHECKING:
    from fedq._api.public import (
        Connection,
        FedAdagrad,
        FedAdam,
        FedAvgG,
        FedAvgM,
        FedAvgU,
        FedAvgW,
        FedBuff,
        FedNova,
        FedProx,
        FedScr,
        FedStc,
        FedYogi,
        Median,
        Metric,
        Reference,
        RemoteDataset,
        RemoteLearner,
        RemoteTensor,
        Run,
        Scaffold,
        TensorDataset,
        TrimmedMean,
        connect,
        load,
    )
else:

    def __getattr__(name):
        """Imports torch only once it is needed, so that `fedq --help` and workers do not."""
        if name not in __all__:
            raise AttributeError(f"module 'fedq' has no attribute {name!r}")
        from fedq._api import public

        return getattr(public, name)

    def __dir__():
        return __all__
