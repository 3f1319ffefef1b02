"""From a form to a module. Ask `policy.refusal` first: nothing here knows the site's rules."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from torch import nn

from fedq_common import code
from fedq_common.errors import one_line
from fedq_common.forms import builders, hugging_face, likeness
from fedq_common.forms.code_form import load_code
from fedq_common.forms.graph_form import load_graph
from fedq_common.layer_names import freeze
from fedq_common.models import build_model, keeping_globals, seed_globals
from fedq_protos.forms import CodeForm, Form, GraphForm, RecipeForm
from fedq_protos.names import Blob


def load_model(form: Form, path_of: Callable[[Blob], Path], seed: int) -> nn.Module:
    """On the CPU. The caller copies in the values of everything in its state dict."""
    if isinstance(form, GraphForm):
        return load_graph(form, path_of(form.program))
    if isinstance(form, CodeForm):
        return load_code(form, path_of(form.module))
    if not form.likeness or not (others := _other_versions(form)):
        return _built(form, seed)
    advice = f"it has {others}, so give both the same version"
    try:
        model = _built(form, seed)
    except Exception as error:  # Another version may fail in any way.
        cause = str(error) if isinstance(error, code.Unavailable) else one_line(error)
        raise code.Unavailable(f"this worker cannot build the model: {cause}; {advice}") from error
    if found := likeness.difference(form.likeness, model):
        raise code.Unavailable(f"this worker builds another model: {found}; {advice}")
    return model


def why_unavailable(form: RecipeForm) -> str | None:
    """Imports the factory, and may run it, so it is only for one that the policy allows."""
    if (reason := _why_not_imported(form)) or not _other_versions(form):
        return reason
    try:
        with keeping_globals():
            load_model(form, lambda blob: Path(), 0)
    except code.Unavailable as error:
        return str(error)
    return None


def _built(form: RecipeForm, seed: int) -> nn.Module:
    model = _from_factory(form, seed)
    freeze(model, form.freeze)
    return model


def _from_factory(form: RecipeForm, seed: int) -> nn.Module:
    if form.factory.name != builders.TRANSFORMERS:
        return build_model(form.factory, form.args, seed)
    if reason := _why_not_imported(form):
        raise code.Unavailable(reason)
    seed_globals(seed)
    defaults = form.likeness.defaults if form.likeness else []
    return hugging_face.build(**form.args, defaults=defaults)  # type: ignore[arg-type]


def _other_versions(form: RecipeForm) -> str:
    """In words, or an empty string. The same versions build the same model."""
    if not form.likeness:
        return ""
    installed = likeness.installed_versions()
    return " and ".join(
        f"{name:.40} {installed.get(name, 'missing')} where the job has {version:.40}"
        for name, version in form.likeness.versions.items()
        if installed.get(name) != version
    )


def _why_not_imported(form: RecipeForm) -> str | None:
    try:
        if form.factory.name == builders.TRANSFORMERS:
            import_module("transformers")
            if form.args.get("lora") is not None:
                import_module("peft")
        else:
            code.load(form.factory)
    except code.Unavailable as error:
        return str(error)
    except Exception as error:  # Importing runs the module, which may fail in any way.
        return f"cannot import {form.factory.name}: {one_line(error)}"
    return None
