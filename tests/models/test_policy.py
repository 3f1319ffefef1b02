"""A site's rules, and what a worker does with a form that is not as it should be."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load, save

from fedq._models.choice import library_recipes
from fedq_common.code import Unavailable
from fedq_common.data.columns import Call
from fedq_common.errors import InvalidInput
from fedq_common.forms import builders, program
from fedq_common.forms.loading import load_model, why_unavailable
from fedq_common.forms.operators import ORDINARY
from fedq_common.forms.policy import refusal
from fedq_protos.forms import CodeForm, GraphForm, Policy, RecipeForm
from fedq_protos.names import Blob, Code
from support import menagerie, zoo
from support.shipping import recipe, ship, terms

BLOB = Blob(sha256="0" * 64, size=1)


def named(name, /, **args):
    return RecipeForm(factory=Code(name=name), args=args)


@pytest.mark.processes
def test_deciding_needs_no_torch():
    check = "import sys, fedq_common.forms.policy; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("format", ["pickle", "torchscript"])
def test_code_needs_the_operators_consent(format):
    form = CodeForm(format=format, module=BLOB)
    assert 'policy.models does not list "code"' in refusal(form, Policy())
    assert refusal(form, Policy(models=["code"])) is None


@pytest.mark.parametrize(
    "form",
    [
        named("north_models:build"),
        named("torchvision.models:get_model", name="resnet18"),
        named("torchvision.models:resnet18.__globals__"),
        named("torchvision.models.detection:ssd300_vgg16"),
        named("torchvision.models:resnet18", weights="DEFAULT"),
        named("torchvision.models:resnet18", pretrained=True),
    ],
)
def test_other_factories_and_downloads_must_be_listed(form):
    name = form.factory.name
    assert "policy.allow" in refusal(form, Policy(allow=["south_models:build"]))
    assert f"--allow {name}" in refusal(form, Policy())
    assert refusal(form, Policy(allow=[name])) is None
    assert "policy.models" in refusal(form, Policy(allow=[name], models=["graph"]))
    assert refusal(form, terms(allow=[name], unavailable={name: "no module"})) == "no module"


def test_the_lists_name_real_things():
    import torchvision
    import transformers

    for name in builders.TORCHVISION:
        assert callable(getattr(torchvision.models, name.partition(":")[2]))
        assert refusal(named(name, weights=None, num_classes=2), Policy()) is None
    assert set(transformers.CONFIG_MAPPING.keys()) >= builders.FAMILIES
    assert [name for name in ORDINARY if not hasattr(torch.ops.aten, name[5:])] == []


@pytest.mark.parametrize("name", ["aten.from_file", "aten.save", "aten.set_", "aten.as_strided"])
def test_other_operators_must_be_listed(name):
    form = GraphForm(program=BLOB, operators=["aten.linear", name])
    assert f"policy.operators does not list {name};" in refusal(form, Policy())
    assert refusal(form, Policy(operators=[name])) is None


@pytest.mark.parametrize("name", ["aten.*", "lgamma", "aten::lgamma", "aten.lgamma.default"])
def test_a_listing_that_could_match_nothing_is_an_error(name):
    with pytest.raises(ValidationError, match="must name one operator in full"):
        Policy(operators=[name])


@pytest.fixture
def lora():
    (form,) = library_recipes(menagerie.gpt2_lora(), None)
    return form


@pytest.mark.parametrize(
    ("table", "key", "value", "culprit"),
    [
        (None, "attention", "someone/kernel", "someone/kernel"),
        ("config", "model_type", "timm_wrapper", "timm_wrapper"),
        ("config", "auto_map", {"AutoModel": "remote.Model"}, "auto_map"),
        ("config", "_name_or_path", "folder", "_name_or_path"),
        ("config", "inner", {"attn_implementation": "someone/kernel"}, "attn_implementation"),
        ("lora", "megatron_core", "a.module", "megatron_core"),
    ],
)
def test_a_transformers_recipe_reaches_for_nothing_outside(lora, table, key, value, culprit):
    assert refusal(lora, Policy()) is None
    (lora.args[table] if table else lora.args)[key] = value
    assert culprit in refusal(lora, Policy(allow=[builders.TRANSFORMERS]))
    with pytest.raises(InvalidInput, match=culprit):
        load_model(lora, None, 0)


@pytest.mark.parametrize("name", ["pipeline", "GPT2Config", "MambaModel", "__class__"])
def test_a_transformers_recipe_builds_only_its_familys_models(lora, name):
    lora.args["architecture"] = name
    with pytest.raises(InvalidInput, match=f"no gpt2 model called '{name}'"):
        load_model(lora, None, 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(builders.FAMILIES))
def test_no_listed_family_reaches_for_the_network(family, monkeypatch):
    import transformers

    attempts = []
    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect")):
        monkeypatch.setattr(owner, name, lambda *args, **_: attempts.append(args))
    with torch.device("meta"):
        original = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))
        (form,) = library_recipes(original, None)
        assert refusal(form, Policy()) is None
        assert repr(load_model(form, None, 0)) == repr(original)
    assert not attempts


def test_a_worker_says_what_it_lacks(lora, monkeypatch):
    assert why_unavailable(lora) is None
    assert why_unavailable(recipe("support.zoo:mlp")) is None
    assert "differs from the job's" in why_unavailable(named("support.zoo:mlp"))
    assert "No module named 'nowhere'" in why_unavailable(named("nowhere:build"))
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "peft" in why_unavailable(lora)
    with pytest.raises(Unavailable, match=r"pickled by Python 2\.7"):
        load_model(CodeForm(format="pickle", module=BLOB, python="2.7"), lambda _: None, 0)


@pytest.fixture(scope="module")
def graph():
    form, contents = ship(zoo.with_a_spare_part(), Call((torch.ones(2, 6),), {}), "graph")
    return form, contents[form.program]


@pytest.fixture
def load_bytes(graph, tmp_path):
    def load_graph(content, form=graph[0]):
        (tmp_path / "blob").write_bytes(content)
        return load_model(form, lambda _: tmp_path / "blob", 0)

    return load_graph


def edited(content, old, new):
    tensors = load(content)
    text = tensors["program"].numpy().tobytes().decode()
    assert old in text
    tensors["program"] = torch.tensor(list(text.replace(old, new).encode()), dtype=torch.uint8)
    return save(tensors)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aten.tanh.default", "aten.sin.default", "does not declare: aten.sin"),
        ("aten.tanh.default", "aten.tanh.__class__", "has no operator"),
        ("aten.tanh.default", "print", "unknown operation 'print'"),
        ('{"value":0}', '{"value":999}', "meaningless argument"),
        ('{"value":0}', '{"value":-1}', "meaningless argument"),
        ('{"value":0}', json.dumps({"torch": "torch.load"}), "meaningless argument"),
        ('"version":1', '"version":2', "newer fedq's"),
        ('"version":1', '"version":', "damaged"),
        ('"shape":[8,6]', '"shape":[8000000,6000000]', "weights, over the limit"),
        ('"shape":[3]}}', '"shape":[4]}}', "damaged"),
        ('"float32"', '"float33"', "damaged"),
        ('"0.bias":', '"forward.bias":', "damaged"),
        ('"ndim":2}]', '"ndim":2},{"name":"y","dtype":"bool","ndim":1}]', "do not add up"),
    ],
)
def test_a_damaged_program_is_a_clear_error(graph, load_bytes, old, new, message):
    with pytest.raises(InvalidInput, match=message):
        load_bytes(edited(graph[1], old, new))


def test_a_damaged_or_oversized_blob_is_a_clear_error(graph, load_bytes, monkeypatch):
    content = graph[1]
    for damaged in (b"", content[:-5], save({"other": torch.ones(1)})):
        with pytest.raises(InvalidInput, match="graph cannot be loaded"):
            load_bytes(damaged)
    for format in ("pickle", "torchscript"):
        with pytest.raises(InvalidInput, match="cannot load the model's code"):
            load_bytes(b"", CodeForm(format=format, module=BLOB))
    for limit in ("MAX_PROGRAM_BYTES", "MAX_BLOB_BYTES"):
        monkeypatch.setattr(program, limit, 100)
        with pytest.raises(InvalidInput, match="over the limit of 100"):
            load_bytes(content)
        monkeypatch.undo()
