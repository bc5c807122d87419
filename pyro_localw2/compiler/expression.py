"""Scalar expressions. Equal ones are the same object, so common terms are computed once."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

Scalar: TypeAlias = "Expr | float"

COMPARISONS = ("lt", "le", "eq", "ne")
# Functions of the C maths library, under their names there.
LIBRARY = (
    *("exp", "expm1", "log", "log1p", "pow", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
)


class Expr:
    """An operation on other expressions. A truth value is 0 or 1.

    A leaf is a ``"constant"``, whose ``value`` is a float, or a ``"load"``, whose ``value`` is a
    place in memory: the name of a base and a row counted from it. Until a model that was read from
    a file is given its places, the row is a name.
    """

    __slots__ = ("__weakref__", "op", "operands", "value")

    def __init__(self, op: str, operands: tuple["Expr", ...], value: Any) -> None:
        self.op, self.operands, self.value = op, operands, value

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.op, self.operands, self.value)

    def __add__(self, other: Scalar) -> "Expr":
        other = as_expr(other)
        return other if self is ZERO else self if other is ZERO else apply("add", self, other)

    def __sub__(self, other: Scalar) -> "Expr":
        other = as_expr(other)
        return -other if self is ZERO else self if other is ZERO else apply("sub", self, other)

    def __mul__(self, other: Scalar) -> "Expr":
        other = as_expr(other)
        if self is ZERO or other is ZERO:
            return ZERO
        return other if self is ONE else self if other is ONE else apply("mul", self, other)

    def __truediv__(self, other: Scalar) -> "Expr":
        other = as_expr(other)
        return self if self is ZERO or other is ONE else apply("div", self, other)

    def __neg__(self) -> "Expr":
        if self.op == "constant":
            return as_expr(-self.value)
        return self.operands[0] if self.op == "neg" else apply("neg", self)

    def __abs__(self) -> "Expr":
        return as_expr(abs(self.value)) if self.op == "constant" else apply("abs", self)

    def __pow__(self, exponent: Scalar) -> "Expr":
        exponent = as_expr(exponent)
        power = exponent.value if exponent.op == "constant" else None
        if power == 0.5:
            return apply("sqrt", self)
        if power is None or not power.is_integer() or abs(power) > 16:
            return apply("pow", self, exponent)
        if power <= 0:
            return ONE / self**-power if power else ONE
        half = self ** (power // 2)
        return half * half * (self if power % 2 else ONE)

    def __radd__(self, other: float) -> "Expr":
        return as_expr(other) + self

    def __rsub__(self, other: float) -> "Expr":
        return as_expr(other) - self

    def __rmul__(self, other: float) -> "Expr":
        return as_expr(other) * self

    def __rtruediv__(self, other: float) -> "Expr":
        return as_expr(other) / self

    def __lt__(self, other: Scalar) -> "Expr":
        return apply("lt", self, other)

    def __le__(self, other: Scalar) -> "Expr":
        return apply("le", self, other)

    def __gt__(self, other: Scalar) -> "Expr":
        return apply("lt", other, self)

    def __ge__(self, other: Scalar) -> "Expr":
        return apply("le", other, self)


_KNOWN: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def _intern(op: str, operands: tuple[Expr, ...], value: Any = None) -> Expr:
    key = (op, operands, value)
    node = _KNOWN.get(key)
    if node is None:
        node = _KNOWN[key] = Expr(op, operands, value)
    return node


def as_expr(value: Scalar) -> Expr:
    return value if isinstance(value, Expr) else _intern("constant", (), float(value) + 0.0)


ZERO, ONE = as_expr(0.0), as_expr(1.0)


def load(base: str, row: int | str) -> Expr:
    return _intern("load", (), (base, row))


def rows(base: str, first: int, count: int) -> list[Expr]:
    return [load(base, first + i) for i in range(count)]


def apply(op: str, *operands: Scalar) -> Expr:
    return _intern(op, tuple(map(as_expr, operands)))


def where(condition: Expr, yes: Scalar, no: Scalar) -> Expr:
    yes, no = as_expr(yes), as_expr(no)
    if condition.op == "constant":
        return yes if condition.value else no
    return yes if yes is no else apply("where", condition, yes, no)


def equal(a: Scalar, b: Scalar) -> Expr:
    return apply("eq", a, b)


def maximum(a: Scalar, b: Scalar) -> Expr:
    """The larger of the two, or NaN if either is, as in torch."""
    return where(apply("ne", a, a), a, where(apply("le", b, a), a, b))


def minimum(a: Scalar, b: Scalar) -> Expr:
    return where(apply("ne", a, a), a, where(apply("le", a, b), a, b))


def dot(weights: Iterable[Scalar], terms: Iterable[Expr]) -> Expr:
    """The weighted sum of as many terms as there are weights."""
    return sum((term * weight for weight, term in zip(weights, terms, strict=False)), ZERO)


def in_order(outputs: Iterable[Expr]) -> list[Expr]:
    """Everything the outputs depend on, operands first. Long sums are too deep for recursion."""
    done: dict[Expr, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        node = pending[-1]
        missing = [operand for operand in node.operands if operand not in done]
        if missing:
            pending.extend(reversed(missing))
        else:
            done[pending.pop()] = None
    return list(done)


def reading(outputs: Iterable[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """The sources, and each part of the outputs that depends on one."""
    readers = set(sources)
    for node in in_order(outputs):
        if not readers.isdisjoint(node.operands):
            readers.add(node)
    return readers


def substitute(outputs: Sequence[Expr], changes: Mapping[Expr, Expr]) -> list[Expr]:
    new = dict(changes)
    for node in in_order(outputs):
        if node not in new and any(operand in new for operand in node.operands):
            new[node] = apply(node.op, *(new.get(operand, operand) for operand in node.operands))
    return [new.get(output, output) for output in outputs]
