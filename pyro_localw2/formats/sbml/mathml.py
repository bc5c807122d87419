"""From libSBML's trees to expressions."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import libsbml

from ...compiler.expression import ONE, ZERO, Expr, apply, as_expr, load, maximum, minimum, where
from ...compiler.operations import ELEMENTWISE
from ..formulas import TIME, name_of
from ..limits import MOST_OPERATIONS
from .document import refusal

_KINDS = {
    getattr(libsbml, name): name.lower().rpartition("_")[2]
    for name in dir(libsbml)
    if name.startswith(("AST_FUNCTION_", "AST_LOGICAL_", "AST_RELATIONAL_"))
    or name in ("AST_PLUS", "AST_MINUS", "AST_TIMES", "AST_DIVIDE", "AST_POWER")
}
_CONSTANTS = {
    libsbml.AST_CONSTANT_E: as_expr(math.e),
    libsbml.AST_CONSTANT_PI: as_expr(math.pi),
    libsbml.AST_CONSTANT_TRUE: ONE,
    libsbml.AST_CONSTANT_FALSE: ZERO,
    libsbml.AST_NAME_AVOGADRO: as_expr(6.02214179e23),  # the value that Level 3 prescribes
    libsbml.AST_NAME_TIME: TIME,
}
_log = partial(apply, "log")


def symbol(name: str) -> Expr:
    """What an id means in a formula."""
    return load("symbol", name)


def rate_of(name: str) -> Expr:
    return load("rate", name)


def _all(*terms: Expr) -> Expr:
    return reduce(ELEMENTWISE["and"], terms, ONE)


def _chained(op: str) -> Callable[..., Expr]:
    return lambda *terms: _all(*(ELEMENTWISE[op](a, b) for a, b in pairwise(terms)))


def _piecewise(*parts: Expr) -> Expr:
    result = parts[-1] if len(parts) % 2 else as_expr(math.nan)
    for value, condition in reversed(list(zip(parts[::2], parts[1::2], strict=False))):
        result = where(condition, value, result)
    return result


def _factorial(x: Expr) -> Expr:
    gamma = apply("exp", apply("lgamma", x + 1))
    return where(apply("floor", x) < x, gamma, apply("floor", gamma + 0.5))


def _arcsinh(x: Expr) -> Expr:
    sign = where(x < 0, -1, 1)
    return sign * apply("log1p", sign * x + x * x / (1 + (1 + x * x) ** 0.5))


def _inverted(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: 1 / function(x)


def _of_inverse(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(1 / x)


_DIRECT: dict[str, Callable[..., Expr]] = {
    **{x: partial(apply, x) for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{x}": partial(apply, f"a{x}") for x in ("sin", "cos", "tan")},
    "arcsinh": _arcsinh,
    "arccosh": lambda x: _log(x + (x * x - 1) ** 0.5),
    "arctanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) / 2,
}
_RECIPROCALS = {"sec": "cos", "csc": "sin", "cot": "tan"}
_RECIPROCALS |= {f"{name}h": f"{other}h" for name, other in _RECIPROCALS.items()}
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **_DIRECT,
    **{name: _inverted(_DIRECT[x]) for name, x in _RECIPROCALS.items()},
    **{f"arc{name}": _of_inverse(_DIRECT[f"arc{x}"]) for name, x in _RECIPROCALS.items()},
    **{name: _chained(name) for name in ("eq", "lt", "gt")},
    **{"neq": _chained("ne"), "leq": _chained("le"), "geq": _chained("ge")},
    **{"exp": partial(apply, "exp"), "floor": partial(apply, "floor"), "abs": abs, "ln": _log},
    "plus": lambda *terms: sum(terms, ZERO),
    "times": lambda *terms: reduce(partial(apply, "mul"), terms, ONE),
    "minus": lambda *terms: terms[0] - terms[1] if len(terms) > 1 else -terms[0],
    "divide": lambda a, b: apply("div", a, b),
    "power": lambda a, b: apply("pow", a, b),
    "root": lambda degree, x: apply("pow", x, 1 / degree),
    "log": lambda base, x: apply("div", _log(x), _log(base)),
    "ceiling": ELEMENTWISE["ceil"],
    "factorial": _factorial,
    "quotient": lambda a, b: ELEMENTWISE["trunc"](a / b),
    "rem": ELEMENTWISE["fmod"],
    "max": lambda *terms: reduce(maximum, terms),
    "min": lambda *terms: reduce(minimum, terms),
    "piecewise": _piecewise,
    "and": _all,
    "or": lambda *terms: reduce(ELEMENTWISE["or"], terms, ZERO),
    "xor": lambda *terms: reduce(lambda a, b: apply("ne", a, _all(b)), terms, ZERO),
    "not": ELEMENTWISE["invert"],
    "implies": lambda a, b: where(a, _all(b), 1),
}


class Translator:
    """Translates the formulas of one model, with its function definitions written out."""

    def __init__(self, model: Any, ids: set[str]) -> None:
        self.functions = {x.getId(): x for x in model.getListOfFunctionDefinitions()}
        self.symbols = {name: symbol(name) for name in ids}
        self.left, self.costs = 3 * MOST_OPERATIONS, dict[str, int]()
        self.delays: dict[tuple[Expr, ...], Expr] = {}
        """For a value and how long it is delayed, the leaf that stands for the result."""

    def __call__(self, element: Any, local: Mapping[str, Expr] | None = None) -> Expr:
        """The ``math`` of an element, in which ``local`` names hide the model's."""
        try:
            self.left -= self._cost(element.getMath())
            if self.left < 0:
                raise ValueError(
                    f"takes the model past the limit of {MOST_OPERATIONS:,} operations."
                )
            return self._translate(element.getMath(), local or {})
        except RecursionError:
            raise refusal(element, "calls functions too deeply, or one calls itself.") from None
        except ValueError as error:
            raise refusal(element, str(error)) from None

    def _cost(self, node: Any) -> int:
        """The nodes, once written out. Functions that call each other can double at each call."""
        name = node.getName() if node.getType() == libsbml.AST_FUNCTION else ""
        if name in self.functions and name not in self.costs:
            body = self.functions[name].getBody()
            self.costs[name] = 0 if body is None else self._cost(body)
        return 1 + self.costs.get(name, 0) + sum(map(self._cost, _operands(node)))

    def _translate(self, node: Any, local: Mapping[str, Expr]) -> Expr:
        kind = node.getType()
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if node.isNumber():
            return as_expr(node.getValue())
        if kind == libsbml.AST_NAME:
            if (meaning := local.get(node.getName(), self.symbols.get(node.getName()))) is None:
                raise ValueError(f"uses {node.getName()!r}, which the model does not define.")
            return meaning
        args = [self._translate(child, local) for child in _operands(node)]
        if kind == libsbml.AST_FUNCTION:
            return self._call(node.getName(), args)
        if kind == libsbml.AST_FUNCTION_RATE_OF and len(args) == 1 and _is_name(args[0]):
            return rate_of(name_of(args[0]))
        if kind == libsbml.AST_FUNCTION_DELAY and len(args) == 2:
            leaf = load("delayed", f"delay number {len(self.delays) + 1}")
            return args[0] if args[1] is ZERO else self.delays.setdefault(tuple(args), leaf)
        name = _KINDS.get(kind, "")
        if name not in FUNCTIONS:
            raise ValueError(f"uses {node.getName() or name!r}, which is not supported.")
        any_count = name in ("piecewise", "max", "min")
        if not (args if any_count else node.hasCorrectNumberArguments()):
            raise ValueError(f"gives {name!r} {len(args)} argument(s).")
        return FUNCTIONS[name](*args)

    def _call(self, name: str, args: list[Expr]) -> Expr:
        function = self.functions.get(name)
        if function is None or function.getBody() is None:
            raise ValueError(f"calls {name!r}, which the model does not define.")
        if "sbml.org/annotations/" in function.getAnnotationString():
            raise ValueError(f"calls {name!r}, whose annotation stands for a draw or a derivative.")
        names = [function.getArgument(i).getName() for i in range(function.getNumArguments())]
        if len(names) != len(args):
            raise ValueError(f"gives {name!r} {len(args)} argument(s), but it takes {len(names)}.")
        return self._translate(function.getBody(), dict(zip(names, args, strict=True)))


def _is_name(formula: Expr) -> bool:
    return formula.op == "load" and formula.value[0] in ("symbol", "store")


def _operands(node: Any) -> list[Any]:
    """Its children. Those of a long sum or product, which libSBML has nested, come as one list."""
    kind, later = node.getType(), []
    while kind in (libsbml.AST_PLUS, libsbml.AST_TIMES) and node.getNumChildren() == 2:
        if node.getChild(0).getType() != kind:
            break
        later.append(node.getChild(1))
        node = node.getChild(0)
    return [*map(node.getChild, range(node.getNumChildren())), *reversed(later)]
