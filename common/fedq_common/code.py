"""Importing the user's functions by name, and noticing another version of them."""

import ast
import gc
import hashlib
import importlib
import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, reduce
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any

from fedq_common.errors import InvalidInput, users_code
from fedq_protos.names import Code
from fedq_protos.settings import unknown

# Sites upgrade these at their own pace. Their builders are checked by the tensors they produce.
_LIBRARIES = {"torch", "torchvision", "transformers"}

# Likewise, where they give a metric.
_METRIC_LIBRARIES = {"sklearn", "torchmetrics"}

_WAY_OUT = "define it in a module of its own, such as losses.py, and import it from there"

_sources_at_import: dict[str, str] = {}
_parsing = threading.Lock()


class Unavailable(InvalidInput):
    """This process lacks the code, or has another version of it."""


def name_of(function: Callable[..., Any]) -> str:
    """As `module:function`, by which another process would find this very one."""
    module, path = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if found is not function:
        raise InvalidInput(
            f"workers import a function by its name, and {function!r:.80} has none; {_WAY_OUT}"
        )
    return f"{module}:{path}"


def public_name_of(function: Callable[..., Any]) -> str:
    """Without the private module in which a library defines what it offers elsewhere."""
    module, _, path = name_of(function).partition(":")
    public = module.partition("._")[0]
    return f"{public if getattr(sys.modules[public], path, None) is function else module}:{path}"


def identify_metric(name: str) -> Code:
    if _top(name) not in _METRIC_LIBRARIES:
        return identify(name)
    with users_code(f"cannot import {name}"):
        load(code := Code(name=name))
    return code


def _top(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def identify(name: str) -> Code:
    """The version of `module:function` that this process sees on disk."""
    with users_code(f"cannot import {name}"):
        code = Code(name=name, digest=_digest(_sources(name)))
        load(code)
    return code


def load(code: Code) -> Callable[..., Any]:
    """Import exactly this version, afresh if any of its files was edited since the last time."""
    is_any_version = code.digest is None and _top(code.name) in _METRIC_LIBRARIES
    sources = {} if is_any_version else _sources(code.name)
    if _digest(sources) != code.digest:
        raise Unavailable(
            f"the source of {code.name} ({', '.join(sorted(sources))}) differs from the job's; "
            "give the coordinator and every worker the same version of it"
        )
    if any(_sources_at_import.get(module, text) != text for module, text in sources.items()):
        for module in sources:
            sys.modules.pop(module, None)
    _sources_at_import.update(sources)
    module_name, _, path = code.name.partition(":")
    try:
        imported = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise Unavailable(f"cannot import {code.name}: {error}") from error
    try:
        found: Any = reduce(getattr, path.split("."), imported)
    except AttributeError:
        known = [key for key, value in vars(imported).items() if callable(value)]
        raise Unavailable(f"{module_name}: {unknown('name', path, known)}") from None
    if not callable(found):
        raise Unavailable(f"{code.name} is a {type(found).__name__}, not a function or a class")
    function: Callable[..., Any] = found
    return function


def _digest(sources: dict[str, str]) -> str | None:
    listing = json.dumps(sources, sort_keys=True).encode()
    return hashlib.sha256(listing).hexdigest() if sources else None


def _sources(name: str) -> dict[str, str]:
    """The text of the function's module, and of all that it imports from the same place."""
    module, top = name.partition(":")[0], _top(name)
    if top in _LIBRARIES:
        return {}
    if top == "__main__":
        raise Unavailable(
            f"{name} is defined in a script or a notebook, which workers cannot import; {_WAY_OUT}"
        )
    importlib.invalidate_caches()
    try:
        spec = find_spec(module)
    except ModuleNotFoundError:
        spec = None
    if spec is None:
        raise Unavailable(f"cannot import {name}: No module named {module!r}")
    if not (spec.origin or "").endswith(".py"):  # A compiled module has no source.
        return {}
    root = Path(spec.origin or "").parents[
        module.count(".") + bool(spec.submodule_search_locations)
    ]
    # Beside an installed package lie other people's.
    is_installed = root.name in ("site-packages", "dist-packages")
    sources, waiting = {}, [module]
    while waiting:
        current = waiting.pop()
        if current in sources or (is_installed and current.partition(".")[0] != top):
            continue
        base = root.joinpath(*current.split("."))
        for file in (base / "__init__.py", base.parent / f"{base.name}.py"):
            if current and file.is_file():
                sources[current] = decode_source(file.read_bytes())
                waiting += _imports(sources[current], file, root)
                break
        if "." in current:
            waiting.append(current.rpartition(".")[0])
    return sources


@lru_cache(maxsize=1024)
def _import_statements(source: str, file: Path) -> list[ast.AST]:
    # Python 3.11's ast.parse fails if another thread enters it, as one can during a collection.
    with _parsing, ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
        gc.disable()
        tree = ast.parse(source, str(file))
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def _imports(source: str, file: Path, root: Path) -> Iterator[str]:
    """Every dotted name that the file's import statements might load."""
    package = file.parent.relative_to(root).parts
    for node in _import_statements(source, file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            anchor = package[: len(package) + 1 - node.level] if node.level else ()
            parent = [*anchor, *filter(None, [node.module])]
            yield from (".".join([*parent, alias.name]) for alias in node.names)
