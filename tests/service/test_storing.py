"""Sending, listing, fetching and deleting, embedded and against a coordinator process."""

import signal
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fedq
from fedq._api.transfer import Transfer
from support import zoo
from support.cluster import stored_bytes
from support.learning import QUIET, assert_same_bits, records, weights


def test_a_dataset_of_many_chunks_comes_back_as_it_went(fed, capsys):
    columns, labels = [torch.randn(40, 33_000), torch.randint(9, (40, 2))], torch.arange(40)
    sent = fedq.TensorDataset(columns, labels)

    ref = fed.send_dataset(sent, "wide", "two inputs", chunk_size=1_000_003, progress=True)
    back = fed.fetch_dataset(ref, progress=True)

    assert_same_bits((back.columns, back.labels, back[3]), (columns, labels, sent[3]))
    (listed,) = [each for each in fed.get_available_datasets() if each == ref]
    assert (listed.name, listed.description, listed.meta["owner"]) == (
        "wide",
        "two inputs",
        fed.user,
    )
    bars = capsys.readouterr().err
    assert "Sending wide: 100%" in bars
    assert "Fetching the dataset: 100%" in bars
    remote = fed.RemoteDataset("wide")
    assert (remote.identifier, remote.nb_samples) == (ref.identifier, 40)
    assert remote.input_dtype == torch.float32
    assert [list(each.shape) for each in (*remote.inputs, remote.labels)] == [
        [40, 33_000],
        [40, 2],
        [40],
    ]


def test_a_name_that_two_datasets_have_finds_neither(fed):
    first, _ = (fed.send_dataset(records(2), "twin") for _ in range(2))

    with pytest.raises(fedq.InvalidInput, match=f"2 datasets are named.*{first.identifier}"):
        fed.RemoteDataset("twin")
    with pytest.raises(fedq.NotFound, match="did you mean 'twin'"):
        fed.RemoteDataset("twins")


def test_a_models_parameters_and_buffers_come_back_by_exact_name(fed):
    def build():
        return zoo.tied_and_frozen().append(nn.BatchNorm1d(3))

    sent, other = build(), build()
    sent(torch.randn(5, 6))

    ref = fed.send_model(sent, "tied", chunk_size=100)
    fed.fetch_model_weights(other, ref)

    assert_same_bits(weights(other), weights(sent))
    assert ref in fed.get_available_models()
    before = weights(wrong := zoo.tied_and_frozen())
    with pytest.raises(fedq.InvalidInput, match=r"'4\.\w+' is not in the model"):
        fed.fetch_model_weights(wrong, ref)
    assert_same_bits(weights(wrong), before)


def test_converting_a_tensor_makes_a_new_one(fed):
    values = torch.tensor([[1.5], [2.5]], dtype=torch.float64)
    x, y = fed.RemoteTensor(values), fed.RemoteTensor(torch.tensor([0, 1]))
    before = fed.RemoteDataset(inputs=[x], labels=y, name="joined", description="kept")

    whole = x.to(torch.int32)
    after = fed.RemoteDataset(inputs=[whole, before.inputs[0].to(torch.bfloat16)], labels=y)

    assert (x.dtype, whole.dtype, whole.shape) == (torch.float64, torch.int32, values.shape)
    assert whole.identifier != x.identifier
    assert (before.name, before.description, before.input_dtype) == ("joined", "kept", x.dtype)
    assert_same_bits(fed.fetch_dataset(before).columns, [values])
    assert_same_bits(fed.fetch_dataset(after).columns, [values.int(), values.float()])
    with pytest.raises(fedq.InvalidInput, match=r"inputs have \[2\] rows, but the labels 3"):
        fed.RemoteDataset(inputs=[x], labels=fed.RemoteTensor(torch.zeros(3)))


def test_federating_deals_out_every_record_and_is_repeatable(fed):
    data = fed.RemoteDataset(records(31))
    by_label = data.federate(3, {"name": "k_labels", "k": 1})

    assert data.federate(3).client_sizes == [11, 10, 10]
    assert sorted(by_label.client_sizes) == sorted(records(31).tensors[1].bincount().tolist())
    assert by_label.federate(3).identifier == data.federate(3).identifier != by_label.identifier
    with pytest.raises(fedq.InvalidInput, match="31 examples cannot be split over 32"):
        data.federate(32)


def test_deleting_frees_the_disk_of_every_copy(fed, state):
    before, rows = stored_bytes(state), 2_000
    x = fed.RemoteTensor(torch.randn(rows, 6, dtype=torch.float64))
    y = fed.RemoteTensor(torch.zeros(rows, dtype=torch.int64))
    data = fed.RemoteDataset(inputs=[x.to(torch.float32)], labels=y)
    sharing = fed.RemoteDataset(inputs=[y], labels=y)
    learner = fed.RemoteLearner(zoo.mlp(), parts := data.federate(2), **QUIET)
    learner.fit(1, batch_size=rows)
    learner.test(data, batch_size=rows)

    fed.delete_dataset(data)

    assert len(fed.fetch_dataset(sharing)) == rows
    fed.delete_dataset(sharing)
    assert stored_bytes(state) - before < rows * 6 * 4 / 2  # Not even one client's inputs.
    assert learner.get_model()
    for gone in (
        lambda: fed.fetch_dataset(parts),
        lambda: x.to(torch.half),
        lambda: learner.fit(1),
    ):
        with pytest.raises(fedq.NotFound):
            gone()
    for _ in range(2):
        fed.delete_module(learner.model_ref)
        fed.delete_dataset(data)
        fed.delete_dataset("Never there")
    assert stored_bytes(state) == before
    assert learner.model_ref not in fed.get_available_models()


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "0 examples"),
        (DataLoader(records()), "not a DataLoader"),
        ([(torch.ones(2), 0), (torch.ones(3), 0)], "item 1"),
        ([(torch.tensor([torch.nan]), 0)], "NaN"),
    ],
    ids=["empty", "loader", "ragged", "nan"],
)
def test_a_bad_dataset_is_refused_and_nothing_is_stored(fed, state, dataset, message):
    before = stored_bytes(state)

    with pytest.raises(fedq.InvalidInput, match=message):
        fed.send_dataset(dataset, "bad")

    assert stored_bytes(state) == before


def test_an_interrupted_upload_leaves_nothing(fed, state, monkeypatch, request):
    def read_then_interrupt(path, position, size):
        if position == 20 * size:
            assert stored_bytes(state) > before
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if position >= 20 * size:
            assert ending.wait(60)
        return path.read_bytes()[position : position + size]

    def end(transfer):
        ending.set()
        real_end(transfer)

    # A process that was started in the background ignores Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    ending, real_end = threading.Event(), Transfer.end
    monkeypatch.setattr(Transfer, "end", end)
    monkeypatch.setattr("fedq_common.transport.chunks.read_at", read_then_interrupt)
    before = stored_bytes(state)

    with pytest.raises(KeyboardInterrupt):
        fed.send_dataset(records(99, seed=42), "cut short", chunk_size=100)

    assert stored_bytes(state) == before
    assert "cut short" not in [each.name for each in fed.get_available_datasets()]


async def test_devices_and_optimizers_are_listed_from_inside_a_running_loop(fed):
    assert fed.get_available_devices() == ["cpu"]
    assert fed.get_available_optimizers() == ["SGD", "Adam", "AdamW"]
