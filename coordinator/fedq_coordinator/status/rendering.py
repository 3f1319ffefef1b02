"""HTML from the templates. A page is one file, and its policy lets it load nothing else."""

import base64
import hashlib
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedq_coordinator.status import figures
from fedq_coordinator.status.charts import is_finite
from fedq_coordinator.status.settings import settings_of

_STYLE, _SCRIPT = (
    (files(__package__) / "templates" / name).read_text(encoding="utf-8")
    for name in ("style.css", "refresh.js")
)


def _only(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


_POLICY = f"default-src 'none'; style-src {_only(_STYLE)}; img-src data:; base-uri 'none'"
STILL_POLICY = f"{_POLICY}; form-action 'none'"
LIVE_POLICY = (
    f"{_POLICY}; form-action 'self'; script-src {_only(_SCRIPT)}; connect-src 'self'; "
    "frame-ancestors 'none'"
)

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(style=Markup(_STYLE), script=Markup(_SCRIPT), still_policy=STILL_POLICY)
_TEMPLATES.filters.update(
    ago=figures.ago,
    counted=figures.counted,
    date=figures.date,
    duration=figures.duration,
    figure=figures.figure,
    fingerprint=hash,
    headline=figures.headline_keys,
    number="{:,}".format,
    settings=settings_of,
    words=figures.words,
)

_TEMPLATES.tests.update(finite=is_finite)


def render(template: str, **context: object) -> bytes:
    # A folder's name may hold bytes that are no text.
    return _TEMPLATES.get_template(template).render(context).encode(errors="replace")
