"""A model that has travelled trains as the original does."""

import copy
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from fedq_common.data.columns import Call, call_for
from fedq_common.forms.graph_form import WrongInput
from fedq_common.models import parts_of
from support.menagerie import SPECIMENS, Specimen, cross_entropy, images
from support.shipping import receive, recipe, ship, train

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@cache
def _shipped(name, kind):
    torch.manual_seed(0)
    original = SPECIMENS[name].build()
    return original, ship(original, SPECIMENS[name].example(), kind)


@pytest.fixture
def pair(tmp_path):
    def original_and_received(name, kind="graph"):
        original, packed = _shipped(name, kind)
        assert packed.form.kind == kind
        return copy.deepcopy(original), receive(packed, original, tmp_path)

    return original_and_received


def layout(model):
    *groups, aliases = parts_of(model)
    return [[(name, t.shape, t.dtype) for name, t in group.items()] for group in groups], aliases


def assert_trains_alike(original, received, specimen, **options):
    assert layout(received) == layout(original)
    assert_close(train(received, specimen, **options), train(original, specimen, **options))
    assert_close(received.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "graph") for name in SPECIMENS),
        *((name, "recipe") for name in ("gpt2", "gpt2_lora", "bert", "llama")),
        *((name, "code") for name in ("small_vgg", "lstm", "tied", "gpt2_lora")),
    ],
)
def test_training_matches_eager_pytorch(pair, name, kind):
    assert_trains_alike(*pair(name, kind), SPECIMENS[name])


def test_torchvisions_builder_is_a_recipe_for_a_default_site(tmp_path):
    specimen = SPECIMENS["resnet18"]
    original, factory = specimen.build(), recipe("torchvision.models:resnet18", num_classes=3)
    packed = ship(original, specimen.example(), factory=factory)
    assert packed == (factory, {})
    assert_trains_alike(original, receive(packed, original, tmp_path), specimen)


@pytest.mark.parametrize("name", ["small_vgg", "tied"])
def test_torchscript_travels_as_code(tmp_path, name):
    specimen = SPECIMENS[name]
    original = specimen.build()
    packed = ship(torch.jit.script(original), specimen.example(), sites={})
    assert packed.form.format == "torchscript"
    assert_trains_alike(original, receive(packed, original, tmp_path), specimen)


@pytest.mark.parametrize("kind", ["graph", "code", "torchscript"])
def test_the_weights_do_not_travel_with_the_form(kind):
    model = nn.Sequential(nn.Linear(500, 500), nn.Linear(500, 500).requires_grad_(False))
    model.register_buffer("table", torch.randn(250_000))
    if kind == "torchscript":
        model, kind = torch.jit.script(model), "code"
    (blob,) = ship(model, Call((torch.randn(2, 500),), {}), kind).contents
    assert blob.size < 20_000


def test_one_value_per_channel_uses_the_running_statistics(pair):
    original, graph = pair("small_vgg")
    (x,), _ = SPECIMENS["small_vgg"].example(1)
    original.train().classifier[1].eval()
    outputs = []
    for model in (original, graph.train()):
        torch.manual_seed(1)
        outputs.append(model(x))
    assert_close(*outputs)
    assert_close(graph.state_dict(), original.state_dict())
    assert graph.state_dict()["features.1.num_batches_tracked"] == 1


def test_a_graph_keeps_the_signature_and_the_outputs_structure(pair):
    original, graph = pair("dicts")
    (batch,), _ = SPECIMENS["dicts"].example(3)
    output = graph(batch=dict(reversed(batch.items())))
    assert type(output["parts"]) is tuple
    assert_close(output, original(batch))
    original, graph = pair("two_inputs")
    (left, right), _ = SPECIMENS["two_inputs"].example(3)
    assert_close(graph(left, right=right), original(left, right))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([torch.ones(2, 4)], r"takes the arguments \['left', 'right'\]"),
        ([torch.ones(2, 4), 1], "'right' is not laid out as in the example"),
        ([torch.ones(2, 4).double(), torch.ones(2, 2)], "left as float32 with 2 axes, not float64"),
        (
            [torch.ones(2, 5), torch.ones(2, 2)],
            r"left.shape\[1\] is 4, but left has shape \(2, 5\)",
        ),
        ([torch.ones(2, 4), torch.ones(3, 2)], r"shape\[0\] is \w+.shape\[0\]"),
    ],
)
def test_a_graph_refuses_other_arguments(pair, args, message):
    with pytest.raises(WrongInput, match=message):
        pair("two_inputs")[1](*args)


def test_a_graph_refuses_a_length_beyond_its_positions(pair):
    original, graph = (model.eval() for model in pair("encoder"))
    (longest,), _ = SPECIMENS["encoder"].example(length=16)
    assert_close(graph(longest), original(longest))
    with pytest.raises(WrongInput, match=r"tokens.shape\[1\] <= 16"):
        graph(longest.repeat(1, 2))


@pytest.mark.parametrize(
    "name", ["small_vgg", "lstm", "encoder", "two_inputs", "gpt2_lora", "llama"]
)
def test_a_graph_names_no_device_and_reads_no_value_on_the_host(pair, name):
    """The meta device has no values to read, and does not mix with the CPU."""
    graph = pair(name)[1].to("meta")
    columns = tree_map(lambda tensor: tensor.to("meta"), SPECIMENS[name].columns(3))
    args, kwargs = call_for(columns, SPECIMENS[name].style)
    for training in (True, False):
        cross_entropy(graph.train(training)(*args, **kwargs), columns["y"]).backward()
    assert {each.grad.device.type for each in parts_of(graph).parameters.values()} == {"meta"}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["lstm", "encoder", "dicts", "tied", "gpt2_lora"])
def test_vmap_gives_a_graphs_gradient_for_each_example(pair, name):
    original, graph = (model.eval() for model in pair(name))
    specimen = SPECIMENS[name]
    columns = specimen.columns(3)

    def loss(forward, row):
        batch = {key: value[None] for key, value in row.items()}
        return cross_entropy(forward(*call_for(batch, specimen.style)), batch["y"])

    def graphs_loss(weights, row):
        return loss(lambda args, kwargs: functional_call(graph, weights, args, kwargs), row)

    weights = {key: value.detach() for key, value in parts_of(graph).parameters.items()}
    found = vmap(grad(graphs_loss), in_dims=(None, 0))(weights, columns)
    for index in range(3):
        original.zero_grad()
        row = {key: value[index] for key, value in columns.items()}
        loss(lambda args, kwargs: original(*args, **kwargs), row).backward()
        expected = {key: value.grad for key, value in parts_of(original).parameters.items()}
        assert_close({key: value[index] for key, value in found.items()}, expected)


@pytest.mark.processes
def test_a_process_that_lacks_the_class_trains_it(tmp_path):
    original = SPECIMENS["small_vgg"].build()
    columns = SPECIMENS["small_vgg"].columns(4)
    for kind in ("graph", "code"):
        form, contents = _shipped("small_vgg", kind)[1]
        (tmp_path / f"{kind}.json").write_text(form.model_dump_json())
        (tmp_path / kind).write_bytes(*contents.values())
    save_file(original.state_dict(), tmp_path / "weights")
    save_file(columns, tmp_path / "columns")
    worker = """
        import importlib.util, pickle, torch
        from pathlib import Path
        from pydantic import TypeAdapter
        from safetensors.torch import load_file, save_file
        from fedq_common.forms.loading import load_model
        from fedq_protos.forms import Form

        assert importlib.util.find_spec("support") is None
        for kind in ("code", "graph"):
            form = TypeAdapter(Form).validate_json(Path(f"{kind}.json").read_text())
            model = load_model(form, lambda _: Path(kind), 0).train()
            pickle.load = pickle.loads = pickle.Unpickler = None
            model.load_state_dict(load_file("weights"))
            columns = load_file("columns")
            torch.manual_seed(5)
            torch.nn.functional.cross_entropy(model(columns["x"]), columns["y"]).backward()
            save_file({name: p.grad for name, p in model.named_parameters()}, f"{kind}.gradients")
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(worker)], cwd=tmp_path, check=True)
    torch.manual_seed(5)
    cross_entropy(original(columns["x"]), columns["y"]).backward()
    expected = {name: parameter.grad for name, parameter in original.named_parameters()}
    for kind in ("graph", "code"):
        assert_close(load_file(Path(tmp_path, f"{kind}.gradients")), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["recipe", "graph"])
def test_the_real_vgg_11(tmp_path, kind):
    import torchvision

    specimen = Specimen(torchvision.models.vgg11, images(224))
    original = specimen.build()
    packed = ship(original, specimen.example(), kind, factory=recipe("torchvision.models:vgg11"))
    assert sum(blob.size for blob in packed.contents) < 100_000
    received = receive(packed, original, tmp_path)
    assert_trains_alike(original, received, specimen, batches=[(2, 0), (1, 0)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["convnext_tiny", "efficientnet_b0", "mobilenet_v3_small", "shufflenet_v2_x0_5"]
)
def test_other_cnns_need_only_the_default_operators(tmp_path, name):
    import torchvision

    specimen = Specimen(lambda: torchvision.models.get_model(name, num_classes=3), images(64))
    original = specimen.build()
    received = receive(ship(original, specimen.example(), "graph"), original, tmp_path)
    assert_trains_alike(original, received, specimen)
