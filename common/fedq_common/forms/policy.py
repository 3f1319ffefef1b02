"""Whether a site's rules let a form run. Decided on names, before anything is fetched."""

from fedq_common.forms import builders
from fedq_common.forms.operators import ORDINARY
from fedq_protos.forms import Form, FormName, GraphForm, Policy, PolicyReport, RecipeForm

_MAX_NAMED = 10


def refusal(form: Form, rules: Policy | PolicyReport) -> str | None:
    """A sentence that names the rule and what breaks it, or None if the form may run."""
    if reason := kind_refusal(form.kind, rules):
        return reason
    if isinstance(form, RecipeForm):
        unavailable = rules.unavailable if isinstance(rules, PolicyReport) else {}
        return _factory_refusal(form, rules) or unavailable.get(form.factory.name)
    if isinstance(form, GraphForm):
        return _operator_refusal(form, rules)
    return None


def kind_refusal(kind: FormName, rules: Policy | PolicyReport) -> str | None:
    if kind in rules.models:
        return None
    meaning = " (a pickle or TorchScript)" if kind == "code" else ""
    return f'policy.models does not list "{kind}"{meaning}'


def _factory_refusal(form: RecipeForm, rules: Policy | PolicyReport) -> str | None:
    name = form.factory.name
    if name == builders.TRANSFORMERS:  # The builder has the same objections, so listing is no help.
        objection = builders.transformers_objection(form.args)
        return objection and f"policy.allow admits {name}, but never with {objection}"
    if name in rules.allow:
        return None
    way_out = f"the site's operator can add it there, or start the worker with --allow {name:.200}"
    if name not in builders.TORCHVISION:
        return f"policy.allow does not list the factory {name:.200}; {way_out}"
    objection = builders.torchvision_objection(form.args)
    return objection and f"policy.allow must list {name} for {objection}; {way_out}"


def _operator_refusal(form: GraphForm, rules: Policy | PolicyReport) -> str | None:
    strays = sorted(set(form.operators) - ORDINARY - set(rules.operators))
    if not strays:
        return None
    names = ", ".join(f"{name:.100}" for name in strays[:_MAX_NAMED])
    more = f" and {len(strays) - _MAX_NAMED} more" if len(strays) > _MAX_NAMED else ""
    return f"policy.operators does not list {names}{more}; the site's operator can add to it"


def unlisted(name: str, allowed: list[str]) -> str | None:
    if name in allowed:
        return None
    return f"policy.allow does not list {name}; add it there, or start workers with --allow {name}"
