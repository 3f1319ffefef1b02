"""What is written and read, against bytes made by hand and against plain torch and numpy."""

import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedq.serde import syft
from fedq_protos import syft_pb2 as pb
from support.serde import DTYPES, described, field, packed, saved, scripts, tensors

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::UserWarning")
each_strategy = pytest.mark.parametrize("strategy", ["torch", "numpy", "all"])
TEXT = st.text("a#/ \0é語🙂")


def contents(data):
    return io.BytesIO(pb.TorchTensor.FromString(data).contents_bin)


@each_strategy
@settings(max_examples=120)
@given(st.data())
def test_values_survive_a_round_trip(strategy, data):
    tensor = data.draw(tensors(DTYPES[strategy]))

    assert described(syft.loads(syft.dumps(tensor, strategy), "TorchTensor")) == described(tensor)


@each_strategy
@settings(max_examples=30)
@given(st.booleans(), st.integers(-(2**63), 2**63 - 1) | TEXT, st.sets(TEXT), TEXT)
def test_ids_tags_and_descriptions_survive_a_round_trip(strategy, is_parameter, name, tags, text):
    tensor = nn.Parameter(torch.ones(2)) if is_parameter else torch.ones(2)
    tensor.id, tensor.tags, tensor.description = name, tags, text

    back = syft.loads(syft.dumps(tensor, strategy), "Parameter" if is_parameter else "TorchTensor")

    assert (back.id, back.tags, back.description) == (name, tags, text)


def test_a_tensor_without_an_id_is_sent_with_a_fresh_one_and_left_as_it_was():
    tensor = torch.ones(1)

    first, second = (syft.loads(syft.dumps(tensor), "TorchTensor").id for _ in range(2))

    assert isinstance(first, int)
    assert first != second
    assert vars(tensor) == {}


def test_a_tensor_byte_by_byte():
    tensor = torch.tensor([[1.0, -2.0]])
    tensor.id, tensor.tags, tensor.description = 300, {"#a"}, "hi"
    data = bytes.fromhex(
        "0a03 08ac02"  # id
        "121a 0a04 0a020102  1207 666c6f61743332  b20108 0000803f 000000c0"  # shape, dtype, values
        "3202 2361  3a02 6869  4004"  # tag, description, strategy
    )

    assert syft.dumps(tensor, strategy="all") == data
    assert described(syft.loads(data, "TorchTensor")) == described(tensor)


@pytest.mark.parametrize(
    ("name", "values", "wire"),
    [
        ("uint8", [0, 255], packed(16, [0, 255])),
        ("int8", [-128, 127], packed(17, [-128, 127])),
        ("int16", [-1, 300], packed(18, [-1, 300])),
        ("int32", [-(2**31), 1], packed(19, [-(2**31), 1])),
        ("int64", [-(2**63), 2**63 - 1], packed(20, [-(2**63), 2**63 - 1])),
        ("float16", [0.5, -3], field(21, struct.pack("<2f", 0.5, -3))),
        ("float32", [0.5, -3], field(22, struct.pack("<2f", 0.5, -3))),
        ("float64", [0.1, -3], field(23, struct.pack("<2d", 0.1, -3))),
        ("bool", [True, False], packed(24, [1, 0])),
        ("qint8", [-1.5, 1], packed(25, [3, 6])),  # Stored as -2 and 3, in zigzag form.
        ("quint8", [-0.5, 1], packed(26, [0, 3])),
        ("qint32", [-1.5, 1], packed(27, [3, 6])),
        ("bfloat16", [0.5, -3], field(28, struct.pack("<2f", 0.5, -3))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_dtype_has_its_own_list(name, values, wire):
    dtype, data = getattr(torch, name), field(1, packed(1, [2])) + field(2, name)
    if name.startswith("q"):
        tensor = torch.quantize_per_tensor(torch.tensor(values), 0.5, 1, dtype)
        data += field(3, 1) + b"\x25" + struct.pack("<f", 0.5) + field(5, 1)
    else:
        tensor = torch.tensor(values, dtype=dtype)
    tensor.id = "w"

    expected = field(1, field(2, "w")) + field(2, data + wire) + field(8, 4)
    assert syft.dumps(tensor, "all") == expected
    assert described(syft.loads(data + wire, "TensorData")) == described(tensor)


def test_the_torch_strategy_writes_only_a_views_own_elements_in_the_old_format():
    view = torch.arange(10_000.0)[5:8].requires_grad_()

    file = contents(syft.dumps(view))

    assert file.getvalue().startswith(b"\x80\x02")
    plain = torch.load(file)
    assert (plain.tolist(), plain.requires_grad) == ([5, 6, 7], True)
    assert plain.untyped_storage().nbytes() == 12


def test_the_torch_strategy_keeps_strides_sparsity_and_a_scale_for_each_channel():
    scales, zero_points = torch.tensor([0.5, 0.25]), torch.tensor([0, 1])
    channels = torch.quantize_per_channel(torch.ones(2, 3), scales, zero_points, 0, torch.qint8)

    transposed, sparse, quantized = (
        syft.loads(syft.dumps(tensor), "TorchTensor")
        for tensor in (torch.ones(2, 3).T, torch.eye(2).to_sparse(), channels)
    )

    assert transposed.stride() == (1, 3)
    assert (sparse.is_sparse, sparse.to_dense().tolist()) == (True, [[1, 0], [0, 1]])
    assert quantized.q_per_channel_scales().tolist() == [0.5, 0.25]


@pytest.mark.parametrize("zipped", [True, False])
def test_either_format_of_torch_save_is_read(zipped):
    content = saved(torch.arange(6)[1::2], _use_new_zipfile_serialization=zipped)

    assert syft.loads(field(3, content) + field(8, 1), "TorchTensor").tolist() == [1, 3, 5]


def test_the_numpy_strategy_writes_an_npy_file_and_warns_that_it_detaches():
    with pytest.warns(UserWarning, match="drops requires_grad") as caught:
        data = syft.dumps(torch.tensor([[1.0, 2.0]], requires_grad=True), "numpy")

    assert caught[0].filename == __file__
    np.testing.assert_array_equal(np.load(contents(data)), np.float32([[1, 2]]), strict=True)


def test_an_npy_file_may_be_big_endian_and_in_fortran_order():
    file = io.BytesIO()
    np.save(file, np.array([[1, 2, 3], [4, 5, 6]], ">i4", order="F"))

    tensor = syft.loads(field(3, file.getvalue()) + field(8, 2), "TorchTensor")

    assert (tensor.dtype, tensor.tolist()) == (torch.int32, [[1, 2, 3], [4, 5, 6]])


@each_strategy
@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.parametrize("gradient", [[0.0], [1.0, -2.0, 3.0]])
def test_a_parameter_keeps_any_gradient(strategy, requires_grad, gradient):
    parameter = nn.Parameter(torch.ones(len(gradient)), requires_grad)
    parameter.grad = torch.tensor(gradient)

    back = syft.loads(syft.dumps(parameter, strategy), "Parameter")

    assert (type(back), back.requires_grad) == (nn.Parameter, requires_grad)
    assert (back.tolist(), back.grad.tolist()) == (parameter.tolist(), gradient)


@each_strategy
def test_a_sparse_gradient_keeps_its_values(strategy):
    embedding = nn.Embedding(3, 1, sparse=True)
    embedding(torch.tensor([1])).sum().backward()

    back = syft.loads(syft.dumps(embedding.weight, strategy), "Parameter")

    gradient = back.grad.to_sparse(1).coalesce()
    assert (gradient.indices().tolist(), gradient.values().tolist()) == ([[1]], [[1]])
    assert back.grad.is_sparse == (strategy == "torch")


def test_gradients_and_wrapped_tensors_are_in_their_own_fields():
    def scalar(value, inner=b""):
        data = field(1, b"") + field(2, "float32") + field(22, struct.pack("<f", value))
        return field(1, field(1, value)) + field(2, data) + inner + field(8, 4)

    data = scalar(1, field(4, scalar(2)) + field(5, scalar(3)))
    tensor = syft.loads(data, "TorchTensor")
    parameter = syft.loads(
        field(1, field(1, 9)) + field(2, scalar(1)) + field(3, 1) + field(4, scalar(3)), "Parameter"
    )

    assert (tensor.item(), tensor.child.item(), tensor.grad.item()) == (1, 2, 3)
    assert syft.dumps(tensor, "all") == data
    assert (parameter.id, parameter.item(), parameter.grad.item()) == (9, 1, 3)
    assert parameter.requires_grad


@pytest.mark.parametrize(
    ("value", "message", "data"),
    [
        (torch.Size([]), "Size", b""),
        (torch.Size([3, 2**31 - 1]), "Size", b"\x0a\x06\x03\xff\xff\xff\xff\x07"),
        (torch.device("cuda"), "Device", b"\x0a\x04cuda"),
        (torch.bfloat16, "TorchDType", b"\x0a\x0etorch.bfloat16"),
        (torch.channels_last, "MemoryFormat", b"\x0a\x0dchannels_last"),
    ],
)
def test_small_messages_byte_by_byte(value, message, data):
    assert syft.dumps(value) == data
    assert syft.loads(data, message) == value


def test_a_devices_index_is_read_but_not_written():
    assert syft.dumps(torch.device("cuda:1")) == field(1, "cuda")
    assert syft.loads(field(1, "cuda:1"), "Device") == torch.device("cuda:1")


def test_an_id_is_a_number_or_a_string():
    assert [syft.loads(data, "Id") for data in (field(1, 0), field(2, "w"), b"")] == [0, "w", None]


def test_every_script_loads_as_a_module_under_any_of_the_three_names():
    for script, output in scripts():
        data = syft.dumps(script)
        archive = data[data.index(b"PK\x03\x04") :]

        assert data == field(1, archive)
        assert torch.jit.load(io.BytesIO(archive))(torch.ones(2)).tolist() == output
        for message in ("ScriptModule", "ScriptFunction", "TracedModule"):
            assert syft.loads(data, message, trusted=True)(torch.ones(2)).tolist() == output
