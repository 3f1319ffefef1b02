from contextlib import suppress

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedq_common.tensors import Spec
from fedq_common.updates.compression import approximate, largest
from fedq_common.updates.packing import pack, pack_all, unpack, unpack_all
from fedq_protos.tasks import Compression


@st.composite
def tensors(draw):
    """Of every rank, float type, pattern of zeros and kind of value that has a form of its own."""
    shape = draw(st.lists(st.integers(1, 7), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(shape, generator=generator) * draw(st.sampled_from([1e-30, 1e-6, 1, 1e3]))
    values = draw(st.sampled_from([values, values.sign() * 0.3, values.round(), values.bfloat16()]))
    for axes in draw(st.sampled_from([[], [shape], [shape[:1], [1, *shape[1:2]]]])):
        padded = [*axes, *[1] * len(shape)][: len(shape)]
        values = values * (torch.rand(padded, generator=generator) < draw(st.floats(0, 1)))
    return values.to(
        draw(st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]))
    )


@settings(max_examples=600)
@given(tensors())
def test_packing_is_exact_and_never_longer(tensor):
    packed = pack_all({"w": tensor})

    assert sum(each.nbytes for each in packed.values()) <= tensor.nbytes
    for restored in (
        unpack_all(packed, {"w": Spec.of(tensor)})["w"],
        unpack(pack(tensor), Spec.of(tensor)),
    ):
        torch.testing.assert_close(restored, tensor, atol=0, rtol=0)


def test_the_ternary_form_bit_by_bit():
    tensor = torch.zeros(20)
    tensor[[2, 3, 15]] = torch.tensor([0.5, -0.5, 0.5])

    # Gaps 2, 0 and 11 at width 2: low bits 0,0,1 and 1,0,1; high parts 0, 0 and 2 in unary.
    assert msgpack.unpackb(pack(tensor)) == [
        ["gaps", 3, 2, bytes([0b00110100]), bytes([0b11001000])],
        ["signs", 0.5, bytes([0b01000000])],
    ]


@settings(max_examples=600)
@given(tensors(), st.integers(0), st.integers(0, 255), st.integers(0, 2))
def test_garbled_packing_raises_nothing_but_value_error(tensor, position, byte, cut):
    content = bytearray(pack(tensor))
    content[position % min(len(content), 40)] = byte

    with suppress(ValueError):
        assert Spec.of(unpack(bytes(content[: len(content) - cut]), Spec.of(tensor))) == Spec.of(
            tensor
        )


@pytest.mark.parametrize(
    "positions",
    [
        ["gaps", 2**60, 0, b"", b"\x80"],
        ["gaps", 1, 2**40, b"", b"\x80"],
        ["gaps", 1, 2, b"\xc0", b"\x40"],
        ["block", b"\xff" * 99, b"\xff"],
        ["spiral"],
    ],
)
def test_positions_that_claim_too_much_are_refused(positions):
    with pytest.raises(ValueError, match=r"'w' is badly packed"):
        unpack_all(
            {"#w": torch.tensor(list(msgpack.packb([positions, ["signs", 1.0, b"\0"]]))).byte()},
            {"w": Spec(torch.float32, (2, 3))},
        )


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=30), st.data())
def test_largest_is_the_tail_of_a_stable_sort(values, data):
    count = data.draw(st.integers(1, len(values)))

    kept = largest(torch.tensor(values).float(), count).nonzero().flatten().tolist()

    assert kept == sorted(sorted(range(len(values)), key=lambda i: abs(values[i]))[-count:])


@given(tensors())
def test_int8_errs_by_less_than_a_127th_of_the_largest_and_packs_to_a_byte_each(tensor):
    rounded = approximate(Compression(top_k=None, dtype="int8", error_feedback=False), tensor)

    assert (rounded.double() - tensor).abs().max() <= tensor.double().abs().max() / 127
    assert len(pack(rounded)) <= tensor.numel() + 32


def test_an_integer_tensor_is_never_unpacked():
    with pytest.raises(ValueError, match="only floating-point"):
        unpack(pack(torch.tensor([0.0, 1.0])), Spec(torch.int64, (2,)))
