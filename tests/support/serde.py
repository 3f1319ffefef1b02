"""Protobuf's wire format by hand, tensors of every kind, and pickles that misbehave."""

import io
from pathlib import Path

import torch
from hypothesis import strategies as st

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.float32, torch.float64]
STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
LISTED = [*INTEGERS, *FLOATS, torch.bool, torch.bfloat16, *STORED_AS]
DTYPES = {
    "all": LISTED,
    "numpy": [*INTEGERS, *FLOATS, torch.bool, torch.complex64, torch.uint16],
    "torch": [*LISTED, torch.complex64, torch.uint16],
}


def varint(number):
    number %= 2**64
    low, rest = number % 128, number // 128
    return bytes([low + 128]) + varint(rest) if rest else bytes([low])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    content = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(content)) + content


def packed(number, values):
    return field(number, b"".join(map(varint, values)))


def saved(obj, **options):
    file = io.BytesIO()
    torch.save(obj, file, **options)
    return file.getvalue()


def described(tensor):
    """Equal for two tensors just when their dtypes, shapes and values are; NaN equals NaN."""
    if tensor.is_quantized:
        return tensor.dtype, tensor.q_scale(), tensor.q_zero_point(), described(tensor.int_repr())
    return tensor.dtype, tensor.shape, repr(tensor.tolist())


@st.composite
def tensors(draw, dtypes):
    """Of random bits, so with extremes, subnormals and NaNs; some are views."""
    dtype = draw(st.sampled_from(dtypes))
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    stored = STORED_AS.get(dtype, dtype)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    bits = torch.randint(2 if dtype == torch.bool else 256, (256 * 8,), generator=generator)
    tensor = bits.byte().view(stored)[: torch.Size(shape).numel()].reshape(shape)
    if dtype in STORED_AS:
        scale, zero_point = draw(st.sampled_from([0.25, 3.0])), draw(st.integers(0, 127))
        tensor = torch._make_per_tensor_quantized_tensor(tensor, scale, zero_point)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


@st.composite
def garbled(draw, data):
    content = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        # Random ids vary the length, and what is drawn must not depend on it.
        content[draw(st.integers(0, 2**16)) % len(data)] = draw(st.integers(0, 255))
    return bytes(content)


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def touch(path):
    Path(path).touch()
    return torch.ones(1)


class Branch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([2.0, 3.0]))

    def forward(self, x):
        return x * self.weight if bool(x.sum() > 0) else -x


def doubled(x):
    return 2 * x


def scripts():
    """Each kind of TorchScript, with its output for [1, 1]."""
    x = torch.ones(2)
    return [
        (torch.jit.script(Branch()), [2.0, 3.0]),
        (torch.jit.trace(torch.nn.ReLU(), x), [1.0, 1.0]),
        (torch.jit.script(doubled), [2.0, 2.0]),
        (torch.jit.trace(doubled, x), [2.0, 2.0]),
    ]
