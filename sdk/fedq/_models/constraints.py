"""What export assumed about the inputs' sizes, as a block that a worker can evaluate."""

import re
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import torch

from fedq._models.round_trip import Unshippable
from fedq_common.forms.program import Block, Constraints, Node

# From the name of a class of sympy expression to the interpreter's word.
_UNARY = {
    "Abs": "abs",
    "CeilToInt": "ceil",
    "FloorToInt": "floor",
    "Not": "not_",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "RoundToInt": "round",
    "ToFloat": "float",
    "TruncToInt": "trunc",
    "ceiling": "ceil",
    "floor": "floor",
}
_BINARY = {
    "Add": "add",
    "And": "and_",
    "CleanDiv": "floordiv",
    "Equality": "eq",
    "FloatPow": "pow",
    "FloatTrueDiv": "truediv",
    "FloorDiv": "floordiv",
    "GreaterThan": "ge",
    "IntTrueDiv": "truediv",
    "LessThan": "le",
    "Max": "max",
    "Min": "min",
    "Mod": "mod",
    "Mul": "mul",
    "Or": "or_",
    "Pow": "pow",
    "PowByNatural": "pow",
    "PythonMod": "mod",
    "StrictGreaterThan": "gt",
    "StrictLessThan": "lt",
    "Unequality": "ne",
}


def constraints_of(inputs: Mapping[str, torch.Tensor]) -> Constraints:
    """`inputs` are export's fake tensors, whose free sizes are symbols."""
    sizes: dict[str, Any] = {
        f"{name}.shape[{axis}]": size
        for name, tensor in inputs.items()
        for axis, size in enumerate(tensor.shape)
    }
    writer = _Writer(len(sizes))
    verdicts = dict(writer.verdicts(sizes))
    test = Block(inputs=len(sizes), nodes=writer.nodes, output=list(verdicts.values()))
    return Constraints(test=test, meanings=list(verdicts))


class _Writer:
    """Turns the guards that export recorded on sizes into a block of nodes that tests them."""

    def __init__(self, inputs: int) -> None:
        self.nodes: list[Node] = []
        self._inputs = inputs
        self._written: dict[Any, Any] = {}
        self._names: dict[Any, str] = {}

    def verdicts(self, sizes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        environment: Any = None
        symbolic = {}
        for number, (name, size) in enumerate(sizes.items()):
            value = {"value": number}
            if isinstance(size, int):
                yield f"{name} is {size}", self._node("eq", value, size)
                continue
            environment = size.node.shape_env
            # The symbol that the size began as, before export found it equal to something else.
            symbol = size.node._expr
            symbolic[name] = value, size.node.expr
            if symbol.is_Symbol and symbol not in self._written:
                self._written[symbol], self._names[symbol] = value, name
        if environment is None:
            return
        for name, (value, expression) in symbolic.items():
            if (written := self._write(expression)) != value:
                yield f"{name} is {self._text(expression)}", self._node("eq", value, written)
        for symbol, name in self._names.items():
            bounds = environment.var_to_range[symbol]
            for word, sign, bound in (("ge", ">=", bounds.lower), ("le", "<=", bounds.upper)):
                if bound.is_Integer:
                    yield (
                        f"{name} {sign} {bound}",
                        self._node(word, self._write(symbol), int(bound)),
                    )
        for guard in environment.guards:
            expression = environment.replace(guard.expr)
            # Other symbols stand for data, and the graph has its own assertions about those.
            if expression.free_symbols and expression.free_symbols <= self._names.keys():
                yield self._text(expression), self._write(expression)

    def _text(self, expression: Any) -> str:
        from torch.utils._sympy.printers import PythonPrinter  # Sympy is slow to import.

        text = str(PythonPrinter().doprint(expression))
        names = {str(symbol): name for symbol, name in self._names.items()}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

    def _write(self, expression: Any) -> Any:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._written:
            kind, args = type(expression).__name__, list(map(self._write, expression.args))
            if kind in _UNARY:
                self._written[expression] = self._node(_UNARY[kind], *args)
            elif kind in _BINARY:
                self._written[expression] = reduce(
                    lambda a, b: self._node(_BINARY[kind], a, b), args
                )
            else:
                raise Unshippable(f"a graph cannot hold the condition on sizes {expression}")
        return self._written[expression]

    def _node(self, word: str, *args: Any) -> Any:
        self.nodes.append(Node(op=word, args=list(args)))
        return {"value": self._inputs + len(self.nodes) - 1}
