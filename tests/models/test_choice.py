"""Which form is chosen, and what is refused."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fedq._models import choice
from fedq._models.choice import library_recipes
from fedq_common.data.columns import Call
from fedq_common.errors import InvalidInput
from fedq_common.forms.builders import TRANSFORMERS
from fedq_common.forms.graph_form import WrongShape
from fedq_common.models import build_model
from support import zoo
from support.menagerie import SPECIMENS
from support.shipping import receive, recipe, ship, terms

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

X = torch.linspace(-1, 2, 24).view(4, 6)
EXAMPLE = Call((X[:2],), {})


class Quirky(nn.Linear):
    """A layer, then whatever `quirk` does with the module and the layer's output."""

    def __init__(self, quirk):
        super().__init__(6, 3)
        self.quirk, self.calls, self.draws = quirk, 0, random.Random(0)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.quirk(self, super().forward(x))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


@dataclass
class Answer:
    logits: torch.Tensor


def warming_up(model, y):
    model.calls += 1
    return y if model.calls < 1000 else 2 * y


def hooking(model, y):
    y.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return y


def summing(model, y):
    with torch.no_grad():
        model.total += y.mean(0)
    return y - model.total


def reassigning(model, y):
    model.total = 0.9 * model.total + y.detach().mean(0)
    return y * model.total


def noting_the_size(model, y):
    model.rows = y.shape[0]
    return y.view(model.rows, -1)


def in_half_precision(model, y):
    with torch.autocast("cpu", torch.bfloat16):
        return y @ model.weight


def outputs_and_gradients(model, x):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(x)
    output.square().sum().backward()
    return output, model.state_dict(), {name: p.grad for name, p in model.named_parameters()}


UNFAITHFUL = {
    "autograd.Function Reversal": lambda _, y: Reversal.apply(y),
    "backward hook that forward registers": hooking,
    "freeze self.calls": warming_up,
    "draw from random": lambda _, y: y * (1 + (random.random() > 0.999)),
    "random or NumPy": lambda _, y: y * (1 + (np.random.rand() > 0.999)),
    "draw with torch.rand": lambda model, y: y * (1 + (model.draws.random() > 0.999)),
    r"tensor's values; use torch.where.*test_choice.py": lambda _, y: y if y.sum() > 0 else -y,
    "at batch size 1, in train mode, the output differs": lambda _, y: -y if len(y) == 1 else y,
    r"batch size: a graph needs x.shape\[0\] <= 50": lambda _, y: -y if y.shape[0] > 50 else y,
    "use_reentrant=False": lambda _, y: checkpoint(torch.tanh, y, use_reentrant=True),
    "packed sequence": lambda _, y: pack_padded_sequence(y.T, torch.ones(y.shape[0])).data,
    "cannot hold an object of the type Answer": lambda _, y: Answer(y),
}


@pytest.mark.parametrize("cause", UNFAITHFUL)
def test_what_a_graph_would_change_is_refused_and_goes_as_code(cause):
    model = Quirky(UNFAITHFUL[cause])
    with pytest.raises(InvalidInput, match=f"as a graph: .*{cause}"):
        ship(model, EXAMPLE)
    assert ship(model, EXAMPLE, "code").form.format == "pickle"


def test_backward_hooks_are_refused():
    model = zoo.mlp()
    handle = model[2].register_full_backward_hook(lambda *_: None)
    with pytest.raises(InvalidInput, match="lose the backward hook on 2;"):
        ship(model, EXAMPLE)
    handle.remove()
    model[0].bias.register_hook(lambda gradient: gradient.clamp(-100, 100))
    with pytest.raises(InvalidInput, match=r"graph: .*hook on 0.bias.*\n.*code: .*hook on 0.bias"):
        ship(model, EXAMPLE, sites={})


FAITHFUL = {
    "a buffer updated without gradients": summing,
    "a buffer assigned": reassigning,
    "a noted size": noting_the_size,
    "len": lambda _, y: y.view(len(y), -1) / len(y),
    "autocast": in_half_precision,
    "reversal by detach": lambda _, y: 2 * y.detach() - y,
    "where": lambda _, y: torch.where(y.sum() > 0, y, -y),
    "checkpoint": lambda _, y: checkpoint(torch.tanh, y, use_reentrant=False),
    "infinity": lambda _, y: y.masked_fill(torch.tensor([True, False, False]), -torch.inf).softmax(
        1
    ),
    "noise": lambda _, y: y + torch.randn_like(y),
    "cond": lambda _, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "cond")) for n in FAITHFUL]
)
def test_what_a_graph_carries(tmp_path, name):
    original = Quirky(FAITHFUL[name])
    graph = receive(ship(original, EXAMPLE, "graph"), original, tmp_path)
    for x in (X, -X, X[:1]):
        assert_close(outputs_and_gradients(graph, x), outputs_and_gradients(original, x))


def test_spectral_norm_goes_on_iterating_in_a_graph(tmp_path):
    original = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))
    graph = receive(ship(original, EXAMPLE, "graph"), original, tmp_path)
    for x in (X, -X):
        assert_close(outputs_and_gradients(graph, x), outputs_and_gradients(original, x))


def test_a_python_loop_over_time_keeps_its_length(tmp_path):
    original = Quirky(lambda _, y: sum(y[:, step] for step in range(y.shape[1])))
    x = torch.randn(2, 4, 6)
    graph = receive(ship(original, Call((x,), {})), original, tmp_path)
    assert_close(graph(x), original(x))
    with pytest.raises(WrongShape, match=r"x.shape\[1\] is 4"):
        graph(torch.randn(2, 5, 6))


def test_the_refusal_names_each_form_site_and_rule():
    model = Quirky(lambda _, y: y.lgamma())
    sites = {"north": terms(operators=["aten.lgamma"]), "south": terms()}
    with pytest.raises(InvalidInput) as refusal:
        ship(model, EXAMPLE, factory=recipe("support.zoo:mlp"), sites=sites)
    _, as_recipe, as_graph, as_code, way_out = str(refusal.value).splitlines()
    assert "site 'north' refuses: policy.allow" in as_recipe
    assert "--allow support.zoo:mlp" in as_recipe
    assert "site 'south' refuses: policy.operators does not list aten.lgamma" in as_graph
    assert "north" not in as_graph
    assert 'policy.models does not list "code"' in as_code
    assert "policy.allow" in way_out
    assert "aten.lgamma" in ship(model, EXAMPLE, sites={"north": sites["north"]}).form.operators


def test_the_first_form_that_every_site_takes_is_chosen():
    factory, listed = recipe("support.zoo:mlp"), {"allow": ["support.zoo:mlp"]}

    def kind(*sites):
        named = {f"site-{index}": site for index, site in enumerate(sites)}
        return ship(zoo.mlp(), EXAMPLE, factory=factory, sites=named).form.kind

    assert kind() == kind(terms(**listed)) == "recipe"
    assert kind(terms(**listed), terms()) == "graph"
    assert kind(terms(**listed, unavailable={"support.zoo:mlp": "another version"})) == "graph"
    assert kind(terms(models=["graph", "code"]), terms(models=["recipe", "code"])) == "code"


def test_no_graph_is_captured_in_vain(monkeypatch):
    captures = []
    monkeypatch.setattr(choice, "capture", lambda *args: captures.append(args))
    ship(zoo.mlp(), EXAMPLE, factory=recipe("support.zoo:mlp"), sites={})
    ship(zoo.mlp(), EXAMPLE, sites={"north": terms(models=["code"])})
    assert not captures


@pytest.mark.parametrize("name", ["with_a_spare_part", "lazy", "tied_and_frozen"])
def test_a_model_that_has_been_used_is_still_its_own_recipe(name):
    factory = recipe(f"support.zoo:{name}")
    model = build_model(factory.factory, {}, seed=0)
    for _ in range(3):
        model(X).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert ship(model, EXAMPLE, factory=factory, sites={}).form == factory


def test_the_jobs_own_factory_never_runs_in_train_mode(tmp_path):
    factory = recipe("support.zoo:Puppet", stage=str(tmp_path))
    assert ship(zoo.Puppet(tmp_path), EXAMPLE, factory=factory, sites={}).form == factory
    assert not (tmp_path / "steps").exists()


EDITS = {
    r"'4.weight' has shape \(3, 8\), not \(2, 8\)": lambda m: m.__setitem__(4, nn.Linear(8, 2)),
    r"layer '2' is ReLU\(\), not Tanh": lambda m: m.__setitem__(2, nn.Tanh()),
    r"Dropout\(p=0.3.*not Dropout\(p=0.1": lambda m: setattr(m[3], "p", 0.1),
    "'0.weight' is trained, not fixed": lambda m: m[0].requires_grad_(False),
    "'1.bias' is trained, not tied to '0.bias'": lambda m: setattr(m[1], "bias", m[0].bias),
    "the output differs": lambda m: m.register_forward_hook(lambda _, __, y: 2 * y),
}


@pytest.mark.parametrize("difference", EDITS)
def test_a_model_edited_after_its_factory_ran_goes_as_a_graph(difference):
    model, options = zoo.noisy(), {"factory": recipe("support.zoo:noisy"), "sites": {}}
    EDITS[difference](model)
    with pytest.raises(InvalidInput, match=difference):
        ship(model, EXAMPLE, "recipe", **options)
    assert ship(model, EXAMPLE, **options).form.kind == "graph"


def test_a_pretrained_torchvision_model_goes_without_its_download():
    import torchvision

    name = "torchvision.models:squeezenet1_1"
    model, factory = torchvision.models.squeezenet1_1(), recipe(name, weights="DEFAULT")
    assert library_recipes(model, factory) == [factory, recipe(name)]
    assert ship(model, SPECIMENS["resnet18"].example(), factory=factory).form == recipe(name)


def test_a_transformers_recipe_keeps_what_is_frozen_and_leaves_out_the_path(tmp_path):
    SPECIMENS["bert"].build().save_pretrained(tmp_path / "private")
    model = type(SPECIMENS["bert"].build()).from_pretrained(tmp_path / "private")
    model.bert.requires_grad_(False)
    packed = ship(model, SPECIMENS["bert"].example())
    assert packed.form.factory.name == TRANSFORMERS
    assert "private" not in packed.form.model_dump_json()
    received = receive(packed, model, tmp_path)
    trained = [name for name, each in received.named_parameters() if each.requires_grad]
    assert trained == ["classifier.weight", "classifier.bias"]


def test_a_transformers_model_that_differs_from_its_config_is_no_recipe():
    model = SPECIMENS["gpt2"].build()
    model.transformer.drop.p = 0.5
    with pytest.raises(InvalidInput, match=r"in train mode, the output\['logits'\] differs"):
        ship(model, SPECIMENS["gpt2"].example(), "recipe")
    assert model.config.use_cache


def test_torchscript_goes_nowhere_by_default():
    with pytest.raises(InvalidInput, match=r"graph: it is TorchScript.*\n.*policy.models"):
        ship(torch.jit.script(zoo.mlp()), EXAMPLE)


def test_a_model_that_fails_by_itself_is_not_blamed_on_a_form():
    with pytest.raises(InvalidInput, match=r"^the model fails on an example batch: .*shapes"):
        ship(zoo.mlp(inputs=5), EXAMPLE)


@pytest.mark.parametrize("kind", ["graph", "code"])
def test_the_same_model_gives_the_same_blob(kind):
    first, second = (ship(zoo.noisy(), EXAMPLE, kind).form for _ in range(2))
    assert first == second


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 6, max_norm=0.1)
        self.net, self.counting, self.history = zoo.noisy(), zoo.Counting(), []

    def forward(self, x):
        self.history.append(random.random() + np.random.rand())
        self.last = x.add_(1)
        return self.net(x + self.embedding(torch.tensor(1))) + self.counting(x)


@pytest.mark.parametrize("factory", [None, "support.zoo:noisy"])
def test_the_model_and_the_generators_are_left_as_they_were(factory):
    model, x = Restless(), X.clone()
    model.net[1].eval()
    model.net[0].weight.grad = torch.ones(8, 6)

    def state():
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        return copy.deepcopy(
            [
                {
                    name: (id(t), t.data_ptr(), t.tolist(), repr(t.grad))
                    for name, t in tensors.items()
                },
                [(module.training, sorted(vars(module))) for module in model.modules()],
                (model.history, model.counting.calls, x.tolist(), id(Restless.forward)),
                (random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()),
            ]
        )

    before = state()
    packed = ship(model, Call((x,), {}), factory=factory and recipe(factory), sites={})
    assert packed.form.kind == "code"
    assert state() == before
