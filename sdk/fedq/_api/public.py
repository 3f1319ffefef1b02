"""The names of `fedq` that are slow to import, as they need torch."""

from fedq._api.connection import Connection, connect
from fedq._api.data import RemoteDataset, RemoteTensor
from fedq._api.learner import RemoteLearner
from fedq._api.local_data import TensorDataset
from fedq._api.references import Reference
from fedq._api.run import Metric, Run
from fedq._api.trained import load
from fedq_common.strategies.fed_avg_g import FedAvgG
from fedq_common.strategies.fed_avg_m import FedAvgM
from fedq_common.strategies.fed_avg_u import FedAvgU
from fedq_common.strategies.fed_avg_w import FedAvgW
from fedq_common.strategies.fed_buff import FedBuff
from fedq_common.strategies.fed_nova import FedNova
from fedq_common.strategies.fed_opt import FedAdagrad, FedAdam, FedYogi
from fedq_common.strategies.fed_prox import FedProx
from fedq_common.strategies.fed_scr import FedScr
from fedq_common.strategies.fed_stc import FedStc
from fedq_common.strategies.robust import Median, TrimmedMean
from fedq_common.strategies.scaffold import Scaffold

__all__ = [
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
    "Median",
    "Metric",
    "Reference",
    "RemoteDataset",
    "RemoteLearner",
    "RemoteTensor",
    "Run",
    "Scaffold",
    "TensorDataset",
    "TrimmedMean",
    "connect",
    "load",
]
