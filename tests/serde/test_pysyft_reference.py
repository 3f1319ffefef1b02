"""Messages recorded from PySyft 0.2.9, where those are at hand."""

import json

import numpy as np
import pytest
import torch

from fedq.serde import syft
from support.processes import TESTS

REFERENCE = TESTS.parent.parent / "shared" / "reference" / "syft"
if not REFERENCE.is_dir():
    pytest.skip("needs the recorded messages of PySyft", allow_module_level=True)

CASES = json.loads((REFERENCE / "cases.json").read_text())
with np.load(REFERENCE / "messages.npz") as archive:
    MESSAGES = {name: array.tobytes() for name, array in archive.items()}
with np.load(REFERENCE / "expected.npz") as archive:
    EXPECTED = dict(archive)

TENSORS = {"TorchTensor", "Parameter", "TensorData"}
SCRIPTS = {"ScriptModule", "ScriptFunction"}


def each(wanted):
    chosen = [case for case in CASES if wanted(case)]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def load(case, **options):
    return syft.loads(MESSAGES[case["name"]], case["message"], **options)


@each(lambda case: case["message"] in TENSORS)
def test_tensors_decode_to_their_values_and_labels(case):
    tensor, name = load(case), case["name"]

    assert (str(tensor.dtype), list(tensor.shape)) == (f"torch.{case['dtype']}", case["shape"])
    assert isinstance(tensor, torch.nn.Parameter) == (case["message"] == "Parameter")
    values = tensor.int_repr() if tensor.is_quantized else tensor.detach()
    values = values.float() if values.dtype == torch.bfloat16 else values
    np.testing.assert_array_equal(values.numpy(), EXPECTED[name], strict=True)
    if "scale" in case:
        assert (tensor.q_scale(), tensor.q_zero_point()) == (case["scale"], case["zero_point"])
    if f"{name}.grad" in EXPECTED:
        np.testing.assert_array_equal(tensor.grad.numpy(), EXPECTED[f"{name}.grad"], strict=True)
    else:
        assert tensor.grad is None
    if "grad_id" in case:
        assert tensor.grad.id == case["grad_id"]
    if case["message"] == "Parameter":
        assert (tensor.id, tensor.requires_grad) == (case["id"], case["requires_grad"])
    if case["message"] == "TorchTensor":
        assert (tensor.id, tensor.description) == (case["id"], case["description"])
        assert tensor.tags == set(case["tags"])
        is_carried = case["strategy"] == "torch"
        assert tensor.requires_grad == (case["source_requires_grad"] and is_carried)


@each(lambda case: case["message"] in SCRIPTS)
def test_scripts_compute_what_they_did(case):
    x, y, y_neg = (torch.from_numpy(EXPECTED[f"{case['name']}.{k}"]) for k in ("x", "y", "y_neg"))

    for message in (case["message"], "TracedModule"):
        module = load(case | {"message": message}, trusted=True)
        torch.testing.assert_close((module(x), module(-x)), (y, y_neg))


@each(lambda case: case["message"] not in TENSORS | SCRIPTS)
def test_small_messages_decode_and_are_written_with_the_same_bytes(case):
    match case:
        case {"dims": dims}:
            source = expected = torch.Size(dims)
        case {"source": name, "type": kind}:
            source, expected = torch.device(name), torch.device(kind)
        case {"torch_type": name} | {"memory_format_type": name}:
            source = expected = getattr(torch, name.removeprefix("torch."))

    assert (type(load(case)), load(case)) == (type(expected), expected)
    assert syft.dumps(source) == MESSAGES[case["name"]]


@each(
    lambda case: case["message"] == "TorchTensor" and case["strategy"] == "all" and not case["tags"]
)
def test_the_all_strategy_is_written_with_the_same_bytes(case):
    assert syft.dumps(load(case), strategy="all") == MESSAGES[case["name"]]
