"""From a form to a module. Ask `policy.refusal` first: nothing here knows the site's rules."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from torch import nn

from fedq_common import code
from fedq_common.errors import one_line
from fedq_common.forms import builders, hugging_face
from fedq_common.forms.code_form import load_code
from fedq_common.forms.graph_form import load_graph
from fedq_common.models import build_model, seed_globals
from fedq_protos.forms import CodeForm, Form, GraphForm, RecipeForm
from fedq_protos.names import Blob


def load_model(form: Form, path_of: Callable[[Blob], Path], seed: int) -> nn.Module:
    """On the CPU. The caller copies in the values of everything in its state dict."""
    if isinstance(form, GraphForm):
        return load_graph(form, path_of(form.program))
    if isinstance(form, CodeForm):
        return load_code(form, path_of(form.module))
    if form.factory.name != builders.TRANSFORMERS:
        return build_model(form.factory, form.args, seed)
    if reason := why_unavailable(form):
        raise code.Unavailable(reason)
    seed_globals(seed)
    return hugging_face.build(**form.args)  # type: ignore[arg-type]


def why_unavailable(form: RecipeForm) -> str | None:
    """Imports the factory, so it is only for one that the policy allows."""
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
