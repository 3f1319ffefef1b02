"""Bad messages, and objects that no message can hold."""

import io
import struct
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedq.serde import TorchDeserializationException, from_torch, syft
from fedq.serde.syft import TorchSerializationException
from support.serde import Branch, Call, field, garbled, packed, saved, touch

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::UserWarning")
each_strategy = pytest.mark.parametrize("strategy", ["torch", "numpy", "all"])
WRITABLE = ["TorchTensor", "Parameter", "Size", "TorchDType", "Device", "MemoryFormat"]


def listed(shape, dtype, rest):
    return field(2, field(1, packed(1, shape)) + field(2, dtype) + rest) + field(8, 4)


def in_torch(content):
    return field(3, content) + field(8, 1)


def in_numpy(shape, descr, values):
    file = io.BytesIO()
    header = {"shape": tuple(shape), "descr": descr, "fortran_order": False}
    np.lib.format.write_array_header_1_0(file, header)
    return field(3, file.getvalue() + values) + field(8, 2)


def old_format(obj):
    return saved(obj, _use_new_zipfile_serialization=False)


def rebuilt(shape):
    """Pickles as a tensor of this shape over three values."""
    function, (storage, *_) = torch.ones(3).__reduce_ex__(2)
    return Call(function, storage, 0, tuple(shape), (1,) * len(shape), False, {})


def labelled(**attributes):
    tensor = torch.ones(1)
    vars(tensor).update(attributes)
    return tensor


ONE = listed([1], "uint8", packed(16, [1]))
BAD_TENSORS = {
    "unknown strategy number 0": field(3, b"x"),
    "unknown strategy number 3": field(3, b"x") + field(8, 3),
    "unknown strategy number 9": ONE + field(8, 9),
    "'torch' does not go with contents_data": ONE + field(8, 1),
    "'numpy' does not go with no contents": field(8, 2),
    "'all' does not go with contents_bin": field(3, b"x") + field(8, 4),
    "unknown dtype 'complex64'": listed([0], "complex64", b""),
    "negative dimension -1": listed([-1, -1], "uint8", packed(16, [1])),
    "2 values for the shape": listed([3], "uint8", packed(16, [1, 2])),
    "holds values of int8": listed([1], "uint8", packed(16, [1]) + packed(17, [1])),
    "value lies outside the range of uint8": listed([1], "uint8", packed(16, [256])),
    "is_quantized is False": listed([1], "quint8", packed(26, [1])),
    "zero point 256": listed([1], "quint8", field(3, 1) + field(5, 256) + packed(26, [1])),
    "more than 64 dimensions": listed([2**31 - 1] * 10_000, "uint8", b""),
    "grad.* size": ONE + field(5, listed([2], "uint8", packed(16, [1, 2]))),
    "negative dimension -2": in_numpy([-2, -1], "|u1", b"ab"),
    "3 bytes of uint8": in_numpy([2], "|u1", b"abc"),
    "not numbers": in_numpy([1], "<U1", b"a\0\0\0"),
    "not a tensor": in_torch(saved({"w": torch.ones(1)})),
    "not in the message": in_torch(saved(Call(torch.Tensor, 10**6))),
    "values are not in": in_torch(saved(torch.ones(1, device="meta"))),
    "more than a message can hold": in_torch(saved(torch.ones(1).expand(2**20, 2**20))),
    "reaches beyond its values": in_torch(
        old_format(rebuilt([10**6])).rpartition(b"\x80\x02]")[0] + b"\x80\x02]."
    ),
    "claims 40,000,000 bytes": in_torch(
        old_format(torch.ones(77)).replace(b"KMNt", b"J" + struct.pack("<i", 10**7) + b"Nt")
    ),
}


@pytest.mark.parametrize("reason", BAD_TENSORS)
def test_a_bad_tensor_is_refused_with_the_reason(reason):
    with pytest.raises(TorchDeserializationException, match=reason):
        syft.loads(BAD_TENSORS[reason], "TorchTensor")


@pytest.mark.parametrize(
    ("data", "message", "reason"),
    [
        (packed(1, [2, -3]), "Size", "negative dimension"),
        (field(1, "torch.load"), "TorchDType", "unknown dtype"),
        (field(1, "load"), "MemoryFormat", "unknown memory format"),
        (field(1, "abacus"), "Device", "abacus"),
        (field(1, "cuda:256"), "Device", "256"),
        (field(3, 1), "Parameter", "no tensor"),
        (b"", "TorchTensors", "did you mean 'TorchTensor'"),
        (None, "Size", "bytes-like"),
    ],
)
def test_other_bad_messages_are_refused_with_the_reason(data, message, reason):
    with pytest.raises(TorchDeserializationException, match=reason):
        syft.loads(data, message)


@settings(max_examples=40)
@given(st.lists(st.integers(2**20, 2**31 - 1), min_size=1, max_size=4))
def test_a_huge_shape_over_a_few_values_is_refused(shape):
    for data in (
        listed(shape, "uint8", packed(16, [1])),
        in_numpy(shape, "<f8", bytes(8)),
        in_torch(saved(rebuilt(shape))),
        in_torch(old_format(rebuilt(shape))),
    ):
        with pytest.raises(TorchDeserializationException) as caught:
            syft.loads(data, "TorchTensor")
        assert not isinstance(caught.value.__cause__, MemoryError)


def nested(depth, number):
    data = scalar = listed([], "float32", field(22, bytes(4)))
    for _ in range(depth - 1):
        data = scalar + field(number, data)
    return data


@settings(max_examples=20)
@given(st.integers(33, 2000), st.sampled_from([4, 5]))
def test_tensors_nest_32_deep_and_no_deeper(depth, number):
    assert syft.loads(nested(32, number), "TorchTensor").item() == 0
    with pytest.raises(TorchDeserializationException):
        syft.loads(nested(depth, number), "TorchTensor")


@each_strategy
def test_a_tensor_cut_short_anywhere_is_refused(strategy):
    data = syft.dumps(torch.ones(3), strategy)

    for length in range(len(data)):
        with pytest.raises(TorchDeserializationException):
            syft.loads(data[:length], "TorchTensor")


@each_strategy
@settings(max_examples=150)
@given(st.data())
def test_a_garbled_parameter_gives_a_parameter_or_the_one_error(strategy, data):
    parameter = nn.Parameter(torch.ones(2, 3))
    parameter.grad = torch.ones(2, 3)
    content = data.draw(garbled(syft.dumps(parameter, strategy)))

    with suppress(TorchDeserializationException):
        assert isinstance(syft.loads(content, "Parameter"), nn.Parameter)


@given(st.binary(max_size=40), st.sampled_from(WRITABLE))
def test_arbitrary_bytes_give_a_value_that_can_be_written_or_the_one_error(data, message):
    with suppress(TorchDeserializationException):
        assert isinstance(syft.dumps(syft.loads(data, message)), bytes)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_pickles_code_never_runs(tmp_path, trusted):
    call, file = Call(touch, str(tmp_path / "ran")), io.BytesIO()
    np.save(file, np.array([call]), allow_pickle=True)

    for data, message in [
        (in_torch(saved(call)), "TorchTensor"),
        (in_torch(old_format(call)), "TorchTensor"),
        (field(3, file.getvalue()) + field(8, 2), "TorchTensor"),
        (field(1, saved(call)), "ScriptModule"),
    ]:
        with pytest.raises(TorchDeserializationException):
            syft.loads(data, message, trusted=trusted)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_sets_no_attribute_of_its_tensor():
    tensor = syft.loads(in_torch(saved(labelled(detach=1, child=2))), "TorchTensor")

    assert vars(tensor) == {"id": None, "tags": set(), "description": ""}


def test_untrusted_torchscript_is_refused_before_torch_loads_it(monkeypatch):
    archive, calls = from_torch(torch.jit.script(Branch())), []
    monkeypatch.setattr(torch.jit, "load", lambda *args, **_: calls.append(args))

    for message in ("ScriptModule", "ScriptFunction", "TracedModule"):
        with pytest.raises(TorchDeserializationException, match="trusted=True"):
            syft.loads(field(1, archive), message)
    with pytest.raises(TorchDeserializationException, match="TorchScript"):
        syft.loads(in_torch(archive), "TorchTensor")
    assert not calls


def per_channel():
    return torch.quantize_per_channel(torch.ones(1), torch.ones(1), torch.zeros(1), 0, torch.qint8)


def its_own_child():
    tensor = torch.ones(1)
    tensor.child = tensor
    return tensor


@pytest.mark.parametrize(
    ("build", "strategy", "reason"),
    [
        (lambda: torch.ones(1), "tf", "unknown strategy"),
        (lambda: torch.ones(1).bfloat16(), "numpy", "cannot hold"),
        (per_channel, "numpy", "cannot hold"),
        (per_channel, "all", "each channel"),
        (lambda: torch.ones(1).cfloat(), "all", "complex64"),
        (lambda: torch.Size([2**31]), "torch", "each dimension"),
        (lambda: torch.Size([-1]), "torch", "each dimension"),
        (lambda: torch.empty(0, 2**31), "all", "each dimension"),
        (lambda: torch.ones(1).expand(2**29), "torch", "2 GiB"),
        (lambda: torch.ones([1] * 65), "all", "64 dimensions"),
        (lambda: torch.ones(1, device="meta"), "torch", "meta"),
        (nn.UninitializedParameter, "torch", "not a plain tensor"),
        (lambda: torch.float8_e5m2, "torch", "no dtype"),
        (lambda: labelled(id=2**63), "all", "an id is"),
        (lambda: labelled(tags="#one"), "all", "tags are"),
        (lambda: labelled(description=1), "all", "a description is"),
        (lambda: labelled(description="\ud800"), "all", "cannot encode"),
        (lambda: labelled(child=1), "all", "not a plain tensor"),
        (its_own_child, "all", "nested"),
        (Branch, "torch", "script or trace it"),
        (lambda: torch.jit.script(Branch()), "numpy", "torch's own form"),
        (lambda: (1, 2), "torch", "no message for a tuple"),
    ],
)
def test_what_no_message_can_hold_is_refused_with_the_reason(build, strategy, reason):
    obj = build()

    with pytest.raises(TorchSerializationException, match=reason):
        syft.dumps(obj, strategy)
