"""A round's new weights as a small change to the ones before."""

from fedq_common.tensors import Spec, Tensors, prefixed, under
from fedq_common.updates.packing import pack_all, unpack_all


def make_patch(change: Tensors, weights: Tensors) -> Tensors:
    """`change` is what was added to some tensors to get `weights`. The rest go whole."""
    whole = {name: value for name, value in weights.items() if name not in change}
    return prefixed("add", pack_all(change)) | prefixed("set", whole)


def add_change(base: Tensors, change: Tensors) -> Tensors:
    # Adding 0.0 turns -0.0 into the 0.0 that unpacking gives, so both ends get the same bits.
    return {name: base[name] + (value + 0.0) for name, value in change.items()}


def apply_patch(base: Tensors, patch: Tensors) -> Tensors:
    specs = {name: Spec.of(value) for name, value in base.items()}
    return add_change(base, unpack_all(under("add", patch), specs)) | under("set", patch)
