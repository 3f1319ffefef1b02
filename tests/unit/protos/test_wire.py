from contextlib import suppress

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from fedq_common.tensors import TensorFile
from fedq_protos import model_spec, reports, tasks
from fedq_protos.forms import RecipeForm
from fedq_protos.names import Blob, Code
from fedq_protos.shards import Shard, Uploaded
from fedq_protos.wire import MAX_MESSAGE_BYTES, BadMessage, decode, encode

BLOB = Blob(sha256="0" * 64, size=10)
SHARD = Shard(source=Uploaded(blob=BLOB), rows=5)
ADDRESS = {"task": "train-1-abc", "worker": "w1"}
UPLOAD = reports.Upload(id="update", blob=BLOB)
OUTCOME = reports.ClientOutcome(client="7", examples=5, loss_sum=0.5, state=UPLOAD)
MESSAGES = [
    tasks.Task(
        id="test-1-abc",
        inbox="inbox",
        run="run",
        round=1,
        seed=0,
        threads=1,
        stall_timeout=5,
        blueprint=model_spec.ModelSpec(
            form=RecipeForm(factory=Code(name="model:build"), args={"sizes": [1, 2.5, None]}),
            frozen=None,
            loss="l2",
            casting=model_spec.InputSpec(inputs={"x": "float32"}, floats="float32"),
        ),
        weights=BLOB,
        work=tasks.Evaluate(shard=SHARD, batch_size=2),
    ),
    reports.Result(
        **ADDRESS, outcome=reports.TrainOutcome(clients=[OUTCOME], update=UPLOAD, seconds=1)
    ),
    reports.Result(**ADDRESS, outcome=reports.Failed(reason="naïve", cause="crash")),
    reports.UploadChunk(**ADDRESS, upload="update", position=0, data=b"\x00\xff"),
    reports.Fetch(**ADDRESS, sha256=BLOB.sha256),
    reports.Location(data=b"\xff"),
]
KINDS = {type(message) for message in MESSAGES}
messages = st.sampled_from(MESSAGES)
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


def decodes_or_is_refused(body):
    with suppress(BadMessage):
        assert type(decode(body, *KINDS)) in KINDS


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_survives_the_wire_and_a_newer_senders_extra_field(message):
    with_extra = msgpack.packb(msgpack.unpackb(encode(message)) | {"invented_later": 1})

    assert decode(encode(message), *KINDS) == decode(with_extra, *KINDS) == message


@given(messages, st.data())
def test_a_cut_short_message_is_always_refused(message, data):
    body = encode(message)

    with pytest.raises(BadMessage):
        decode(body[: data.draw(st.integers(0, len(body) - 1))], *KINDS)


@settings(max_examples=500)
@given(messages, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=4))
def test_garbling_raises_nothing_but_bad_message(message, changes):
    body = bytearray(encode(message))
    for position, byte in changes:
        body[position % len(body)] = byte

    decodes_or_is_refused(bytes(body))


@settings(max_examples=300)
@given(messages, st.data(), anything)
def test_any_value_in_any_field_raises_nothing_but_bad_message(message, data, value):
    inner = fields = msgpack.unpackb(encode(message))
    key = data.draw(st.sampled_from(sorted(inner)))
    while isinstance(inner[key], dict) and data.draw(st.booleans()):
        inner = inner[key]
        key = data.draw(st.sampled_from(sorted(inner)))
    inner[key] = value

    decodes_or_is_refused(msgpack.packb(fields))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (bytes(MAX_MESSAGE_BYTES + 1), "over the limit"),
        (b"\xdd\xff\xff\xff\xff", "garbled"),
        (b"\x91" * 100_000, "garbled"),
        (msgpack.packb({"v": 2, "type": "Fetch"}), "version 2"),
        (msgpack.packb({"v": 1, "type": "Pickle"}), "unexpected message type 'Pickle'"),
        (encode(MESSAGES[3]).replace(b"update", b"../../"), "upload"),
    ],
    ids=["oversized", "four billion items", "deep", "version", "type", "a path as a name"],
)
def test_a_refusal_names_its_cause(body, reason):
    with pytest.raises(BadMessage, match=reason):
        decode(body, *KINDS)


@settings(max_examples=300)
@given(st.integers(0), st.integers(0, 255), st.integers(0, 3))
def test_a_garbled_tensor_file_is_refused_or_reads_as_its_header_says(
    tmp_path_factory, position, byte, cut
):
    content = bytearray(save({"a": torch.ones(2, 3), "b": torch.tensor(7)}))
    content[position % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "garbled"
    path.write_bytes(content[: len(content) - cut])

    try:
        file = TensorFile(path)
    except ValueError:
        return
    assert cut == 0
    assert {name: len(file.read(name)) for name in file.specs} == {
        name: spec.numel for name, spec in file.specs.items()
    }
