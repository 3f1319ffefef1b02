"""One step of DP-SGD: its clipping, its sample and its noise."""

import copy

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy import stats
from torch import nn
from torch.nn import functional

from fedq._models.choice import choose_form
from fedq_common.data.columns import Call
from fedq_common.forms.loading import load_model
from fedq_common.privacy.randomness import noised, poisson_sample
from fedq_common.training.losses import objective
from fedq_worker.trainer.pytorch.device_choice import choose_device
from fedq_worker.trainer.pytorch.devices import open_device
from fedq_worker.trainer.pytorch.dp_sgd import gradients, per_record
from fedq_worker.trainer.pytorch.dp_sgd.gradients import NoisedGradients
from fedq_worker.trainer.pytorch.dp_sgd.layerwise import Layerwise
from fedq_worker.trainer.pytorch.replica import Replica
from support import menagerie, zoo
from support.privacy import Hoarder, Telltale

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:There is a perf")


def cnn():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 0)), nn.Tanh()),
        *(nn.MaxPool2d(2, 1), nn.Conv2d(4, 3, 2, bias=False), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(30, 3)),
    )


class Wrapped(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.inner, self.branches = cnn(), branches

    def forward(self, x):
        return self.inner(-x if self.branches and x.abs().max() > 1e9 else x)


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x + x.mean(0))


class Drifting(nn.Linear):
    """Keeps a running mean of its inputs, in a tensor that is no buffer."""

    def __init__(self, *, frozen=False):
        super().__init__(6, 3)
        self.mean = nn.Parameter(torch.zeros(6), requires_grad=False) if frozen else torch.zeros(6)

    def forward(self, x):
        output = super().forward(x - self.mean)
        self.mean.data.add_(0.5 * (x.mean(0) - self.mean))
        return output


def replica_of(model, device="cpu"):
    return Replica(
        copy.deepcopy(model), objective("cross_entropy"), open_device(choose_device(device))
    )


def mean_of(replica, *pieces, expected=1, bound=1.0, noise=0, tolerant=False):
    pieces = [{k: v.to(replica.device) for k, v in piece.items()} for piece in pieces]
    mean = NoisedGradients(replica, lambda: None, tolerant=tolerant).noised_mean(
        pieces, expected=expected, max_grad_norm=bound, noise=noise
    )
    return torch.cat([each.flatten() for each in mean.values()]).cpu()


def by_hand(model, batch, bound):
    """The sum of clipped gradients, each from a model that has seen no other record."""
    total = 0
    for row, (x, y) in enumerate(zip(batch["x"], batch["y"], strict=True)):
        fresh = copy.deepcopy(model)
        weight = batch["w"][row] if "w" in batch else 1
        (weight * functional.cross_entropy(fresh(x[None]), y[None])).backward()
        trained = [p for p in fresh.parameters() if p.requires_grad]
        flat = torch.cat([(p * 0 if p.grad is None else p.grad).flatten() for p in trained])
        total += flat.detach() * min(1, bound / flat.norm().item())
    return total


def examples(*shape, rows=9):
    return {"x": torch.randn(rows, *shape), "y": torch.randint(3, [rows])}


@pytest.mark.parametrize("bound", [0.05, 1.5, 100])
@pytest.mark.parametrize("path", ["layerwise", "vmap", "loop"])
def test_without_noise_a_step_equals_opacuss(path, bound, device, monkeypatch):
    model = cnn() if path == "layerwise" else Wrapped(branches=path == "loop")
    batch, replica = examples(2, 8, 8), replica_of(model, device)
    if path == "layerwise":
        monkeypatch.setattr(per_record.PerRecordModel, "gradients", None)
    elif path == "vmap":
        monkeypatch.setattr(per_record.PerRecordModel, "_alone", None)
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    theirs = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=bound, expected_batch_size=12)
    functional.cross_entropy(GradSampleModule(model)(batch["x"]), batch["y"]).backward()
    theirs.step()

    halves = [{k: v[part] for k, v in batch.items()} for part in (slice(4), slice(4, None))]
    ours = mean_of(replica, *halves, expected=12, bound=bound)

    expected = torch.cat([each.grad.flatten() for each in model.parameters()])
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        zoo.mlp,
        zoo.tied_and_frozen,
        zoo.with_a_spare_part,
        lambda: nn.Sequential(nn.Linear(6, 4), nn.ReLU(inplace=True), nn.Linear(4, 3)),
        lambda: nn.Sequential(nn.Linear(6, 4), nn.GroupNorm(2, 4), nn.Linear(4, 3)),
        lambda: Centred(6, 3),
        Hoarder,
        Drifting,
    ],
    ids=["plain", "tied", "unused", "in place", "group norm", "mixing", "hoarding", "drifting"],
)
def test_each_records_weighted_loss_is_clipped_over_all_parameters_and_leaves_no_trace(make):
    model, batch = make(), examples(6) | {"w": torch.rand(9) * 3}
    replica = replica_of(model)

    torch.testing.assert_close(mean_of(replica, batch), by_hand(model, batch, 1))
    torch.testing.assert_close(replica.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_under_a_limit_no_record_reaches_another_through_a_frozen_weight():
    model, batch = Drifting(frozen=True), examples(6)

    found = mean_of(replica_of(model), batch, tolerant=True)

    torch.testing.assert_close(found, by_hand(model, batch, 1))


def test_a_graph_is_vectorised_and_gives_its_originals_gradients(tmp_path, monkeypatch):
    model, batch = Wrapped(), examples(2, 8, 8)
    shipped = choose_form(
        model, Call((batch["x"],), {}), factory=None, sites={}, seed=0, only="graph"
    )
    (tmp_path / "program").write_bytes(shipped.contents[shipped.form.program])
    graph = load_model(shipped.form, lambda _: tmp_path / "program", 0)
    graph.load_state_dict(model.state_dict())
    monkeypatch.setattr(per_record.PerRecordModel, "_alone", None)

    found = mean_of(Replica(graph, objective("cross_entropy"), torch.device("cpu")), batch)

    torch.testing.assert_close(found, by_hand(model, batch, 1))


@pytest.mark.parametrize("sparse", [False, True])
def test_embeddings_and_recurrent_layers(sparse):
    model = menagerie.Lstm()
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            layer.sparse = sparse
    model, dense = model.eval(), menagerie.Lstm().eval()
    dense.load_state_dict(model.state_dict())
    batch = {"x": torch.randint(10, [3, 5]), "y": torch.randint(2, [3])}

    torch.testing.assert_close(
        mean_of(replica_of(model), batch, bound=0.1), by_hand(dense, batch, 0.1)
    )


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Linear(1, 3)], []),
        ([nn.Conv2d(9, 9, 1), nn.Flatten()], [4, 4]),
        ([nn.Linear(6, 3), nn.Softmax(0)], [6]),
        ([nn.Flatten(0), nn.Linear(54, 3)], [6]),
    ],
)
def test_no_shortcut_is_taken_where_a_layer_would_see_across_the_batch(layers, shape):
    assert not Layerwise(replica_of(nn.Sequential(*layers))).suits(examples(*shape))


@pytest.mark.parametrize("make", [zoo.mlp, lambda: Centred(6, 3), Telltale])
def test_a_record_that_breaks_the_model_counts_as_absent(make):
    model, batch = make(), examples(6)
    others = {name: column[1:].clone() for name, column in batch.items()}
    batch["x"][0] = 777 if make is Telltale else torch.nan

    found = mean_of(replica_of(model), batch, tolerant=True)

    torch.testing.assert_close(found, by_hand(model, others, 1))


def test_a_batch_is_split_until_it_fits_in_memory(monkeypatch):
    model, batch, sizes, real_vmap = Centred(6, 3), examples(6, rows=23), [], per_record.vmap

    def cramped(function, **options):
        def run(weights, some):
            if len(some["y"]) > 3:
                raise torch.OutOfMemoryError
            sizes.append(len(some["y"]))
            return real_vmap(function, **options)(weights, some)

        return run

    monkeypatch.setattr(per_record, "vmap", cramped)
    monkeypatch.setattr(gradients, "free_bytes", lambda _: 12 * 2 * 4 * 21 * 4)

    torch.testing.assert_close(mean_of(replica_of(model), batch), by_hand(model, batch, 1))
    assert sizes == [3] * 7 + [2]


def is_normal(values, deviation):
    """Wrong about true noise once in a billion times."""
    return stats.kstest(values.double().numpy(), "norm", (0, deviation)).pvalue > 1e-9


def test_an_empty_batch_gets_noise_of_the_right_scale_and_half_of_it_would_show(device):
    replica = replica_of(nn.Linear(300, 300), device)

    def noise(multiplier):
        return mean_of(replica, expected=8, bound=0.5, noise=multiplier)

    assert is_normal(noise(3), 3 * 0.5 / 8)
    assert not is_normal(noise(1.5), 3 * 0.5 / 8)
    assert not is_normal(noise(2.7), 3 * 0.5 / 8)


def test_no_seed_decides_the_noise_or_the_sample():
    def draw():
        torch.manual_seed(0)
        np.random.seed(0)
        return noised(torch.zeros(8), 1).tolist(), poisson_sample(200, 0.5).tolist()

    assert all(first != second for first, second in zip(draw(), draw(), strict=True))


def test_samples_are_poisson():
    samples = [poisson_sample(20, 0.05) for _ in range(4000)]

    def is_likely(count, chance):
        return stats.binomtest(int(count), len(samples), chance).pvalue > 1e-10

    assert all(is_likely(count, 0.05) for count in np.bincount(np.concatenate(samples)))
    for size in range(3):
        assert is_likely(sum(len(s) == size for s in samples), stats.binom.pmf(size, 20, 0.05))
