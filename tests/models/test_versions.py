"""Recipes that a job with other versions of the libraries sent."""

import sys
from types import ModuleType

import pytest
import torch
import torchvision
import transformers

from fedq._models.pickling import _users_modules
from fedq._models.recipes import library_recipes
from fedq_common.code import Unavailable
from fedq_common.forms.configs import older_rope
from fedq_common.forms.loading import load_model, why_unavailable
from fedq_protos.forms import RecipeForm
from support import menagerie, zoo
from support.shipping import recipe

SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}


def llama(**rope):
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, rope_theta=5e5, **rope)
    return transformers.LlamaForCausalLM(config)


def from_elsewhere(model, factory=None):
    """As it arrives from a job whose libraries all have the version 0.1."""
    sent = library_recipes(model, factory)[0].model_dump()
    sent["likeness"]["versions"] = dict.fromkeys(sent["likeness"]["versions"], "0.1")
    return RecipeForm.model_validate(sent)


def test_another_version_that_builds_the_same_model_is_accepted():
    resnet = torchvision.models.resnet18(), recipe("torchvision.models:resnet18")
    for model, factory in [(llama(), None), (menagerie.gpt2_lora(), None), resnet]:
        assert why_unavailable(from_elsewhere(model, factory)) is None


@pytest.mark.parametrize("dropped", [["rope_parameters"], ["rope_theta", "rope_scaling"]])
def test_either_spelling_of_rope_gives_its_base(dropped):
    (form,) = library_recipes(llama(), None)
    for key in dropped:
        del form.args["config"][key]

    built = load_model(form.model_copy(update={"likeness": None}), None, 0)

    torch.testing.assert_close(built.model.rotary_emb.inv_freq, 5e5 ** -(torch.arange(8) / 8))


def test_rope_is_also_spelled_as_version_4_has_it():
    scaled = {"model_type": "llama", "rope_parameters": SCALING | {"rope_theta": 5e5}}
    rope = {"rope_type": "default", "rope_theta": 50, "partial_rotary_factor": 0.5}
    neox = older_rope({"model_type": "gpt_neox", "rope_parameters": rope})

    assert older_rope(scaled) == {"rope_theta": 5e5, "rope_scaling": SCALING}
    assert (neox["rotary_emb_base"], neox["rotary_pct"], neox["rope_scaling"]) == (50, 0.5, None)


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rotary_emb.inv_freq"),
        ({"rms_norm_eps": 1e-5}, "variance_epsilon' is 1e-05, not 1e-06"),
        ({"tie_word_embeddings": True}, "named, tied or frozen otherwise"),
        ({"logit_scale": 0.5}, "would ignore the config's 'logit_scale'"),
        ({"use_bias": False}, "would ignore the config's 'use_bias'"),
    ],
)
def test_a_version_that_reads_the_config_otherwise_is_refused_by_name(change, culprit):
    form = from_elsewhere(llama(rope_scaling=dict(SCALING)))
    form.args["config"].update(change)

    assert culprit in why_unavailable(form)
    assert f"transformers {transformers.__version__} where the job has 0.1" in why_unavailable(form)
    with pytest.raises(Unavailable, match=culprit):
        load_model(form, None, 0)


def test_unknown_keys_that_change_nothing_are_dropped():
    form = from_elsewhere(llama())
    form.args["config"].update(top_k=5, torchscript=False, prefix="say", unset=None, newer=3)
    form.likeness.defaults.append("newer")

    assert why_unavailable(form) is None


def test_peft_and_torchvision_are_checked_too():
    lora, name = from_elsewhere(menagerie.gpt2_lora()), "torchvision.models:squeezenet1_1"
    lora.args["lora"]["use_rslora"] = True
    squeezenet = from_elsewhere(torchvision.models.squeezenet1_1(dropout=0.2), recipe(name))

    assert "scaling.default" in why_unavailable(lora)
    assert "'classifier.*.p' is 0.5, not 0.2; it has torchvision" in why_unavailable(squeezenet)


def test_a_model_without_such_libraries_is_sent_as_before():
    (form,) = library_recipes(zoo.mlp(), recipe("support.zoo:mlp"))

    assert form.model_dump().keys() == {"kind", "factory", "args"}


def test_a_library_that_was_installed_into_any_folder_is_not_the_users_code(tmp_path, monkeypatch):
    (record := tmp_path / "elsewhere-1.0.dist-info" / "RECORD").parent.mkdir()
    record.write_text("elsewhere/__init__.py,,\nelsewhere/layers.py,,\n")
    (tmp_path / "elsewhere").mkdir()
    files = {"elsewhere": "elsewhere/__init__.py", "elsewhere.layers": "elsewhere/layers.py"}
    for name, file in (files | {"my_model": "my_model.py"}).items():
        (tmp_path / file).touch()
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        module.__file__ = str(tmp_path / file)

    own = {module.__name__ for module in _users_modules()}

    assert own & {*files, "my_model"} == {"my_model"}
