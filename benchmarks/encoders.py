"""CPU seconds to compress, pack and unpack an update of 11 M weights, on one thread.

    python benchmarks/encoders.py

The tensors have the shapes of ResNet-18's 3x3 convolutions. Each figure is the best of three.
"""

import itertools
import time
from collections.abc import Callable
from functools import partial

import torch

from fedq_common.strategies.fed_scr import FedScr
from fedq_common.strategies.fed_stc import FedStc
from fedq_common.tensors import Spec, Tensors
from fedq_common.updates.compression import approximate, with_error_feedback
from fedq_common.updates.packing import pack_all, unpack_all
from fedq_protos.job import CompressionSettings

Compressor = Callable[[torch.Tensor], torch.Tensor]

CHANNELS = [64] * 5 + [128] * 4 + [256] * 4 + [512] * 4


def step(**settings: object) -> Compressor:
    return partial(approximate, CompressionSettings.model_validate(settings).resolved())


COMPRESSORS = {
    "fed_stc, sparsity 0.99": FedStc(sparsity=0.99).ternarise,
    "fed_stc, sparsity 0.5": FedStc(sparsity=0.5).ternarise,
    "fed_scr, threshold 0.5": FedScr(threshold=0.5).prune,
    "top_k 0.01": step(top_k=0.01),
    "int8": step(dtype="int8"),
    "bf16": step(dtype="bf16"),
}


def measure(compress: Compressor, update: Tensors) -> tuple[float, float, int]:
    started = time.process_time()
    packed = pack_all(with_error_feedback(compress, update, {}))
    encoded = time.process_time()
    unpack_all(packed, {name: Spec.of(value) for name, value in update.items()})
    return encoded - started, time.process_time() - encoded, sum(t.nbytes for t in packed.values())


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    update = {
        str(layer): torch.randn(outputs, inputs, 3, 3) * torch.rand(outputs, 1, 1, 1)
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(CHANNELS))
    }
    dense = sum(value.nbytes for value in update.values())
    print(f"{dense / 4e6:.1f} M weights\n")
    print("| Encoder | Encode | Decode | Smaller by |\n|---|--:|--:|--:|")
    for name, compress in COMPRESSORS.items():
        encode, decode, size = min(measure(compress, update) for _ in range(3))
        print(f"| {name} | {encode:.2f} s | {decode:.2f} s | {dense / size:.0f}x |")


if __name__ == "__main__":
    main()
