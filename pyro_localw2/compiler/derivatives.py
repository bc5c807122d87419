"""Forward and reverse differentiation of expressions, and a bound on their rounding error."""

import math
from collections.abc import Callable, Mapping, Sequence

from .expression import COMPARISONS, ONE, ZERO, Expr, Scalar, apply, as_expr, equal, in_order, where


def _power(result: Expr, base: Expr, exponent: Expr) -> tuple[Expr, Expr]:
    # A Hill function starts at a base of 0, where both textbook formulas give NaN.
    at_zero = equal(base, 0)
    by_base = where(at_zero, equal(exponent, 1), exponent * result / base)
    return by_base, where(at_zero, 0, result * apply("log", base))


def digamma(x: Expr) -> Expr:
    """Reflected onto the positive half, moved up by 10, and then the asymptotic series."""
    z = where(x < 0, 1 - x, x)
    far, series = z + 10, ZERO
    for coefficient in (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) / (far * far)
    value = apply("log", far) - 0.5 / far - series - sum((1 / (z + i) for i in range(10)), ZERO)
    return where(x < 0, value - math.pi / apply("tan", math.pi * x), value)


# Each rule takes the result and the operands, and gives one partial derivative per operand.
_PARTIALS: dict[str, Callable[..., Sequence[Scalar]]] = {
    "add": lambda r, a, b: (1, 1),
    "sub": lambda r, a, b: (1, -1),
    "mul": lambda r, a, b: (b, a),
    "div": lambda r, a, b: (1 / b, -r * (1 / b)),
    "neg": lambda r, a: (-1,),
    "abs": lambda r, a: ((a > 0) - (a < 0),),
    "sqrt": lambda r, a: (where(equal(a, 0), 0, 0.5 / r),),
    "pow": _power,
    "exp": lambda r, a: (r,),
    "expm1": lambda r, a: (r + 1,),
    "log": lambda r, a: (1 / a,),
    "log1p": lambda r, a: (1 / (1 + a),),
    "erf": lambda r, a: (2 / math.sqrt(math.pi) * apply("exp", -a * a),),
    "erfc": lambda r, a: (-2 / math.sqrt(math.pi) * apply("exp", -a * a),),
    "lgamma": lambda r, a: (digamma(a),),
    "sin": lambda r, a: (apply("cos", a),),
    "cos": lambda r, a: (-apply("sin", a),),
    "tan": lambda r, a: (1 + r * r,),
    "asin": lambda r, a: (1 / (1 - a * a) ** 0.5,),
    "acos": lambda r, a: (-1 / (1 - a * a) ** 0.5,),
    "atan": lambda r, a: (1 / (1 + a * a),),
    "atan2": lambda r, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda r, a: (apply("cosh", a),),
    "cosh": lambda r, a: (apply("sinh", a),),
    "tanh": lambda r, a: (1 - r * r,),
}
_FLAT = ("constant", "load", "floor", "detach", *COMPARISONS)


def _partials(node: Expr) -> list[Expr]:
    return [as_expr(partial) for partial in _PARTIALS[node.op](node, *node.operands)]


def _powers(nodes: Sequence[Expr]) -> set[Expr]:
    """Exponentials of logarithms. ``exp(n log t)`` is flat at 0, where its exponent is not."""
    logarithmic: set[Expr] = set()
    for node in nodes:
        if node.op == "log" or not logarithmic.isdisjoint(node.operands):
            logarithmic.add(node)
    return {node for node in logarithmic if node.op == "exp"}


def tangents(outputs: Sequence[Expr], seeds: Mapping[Expr, Expr]) -> list[Expr]:
    """How the outputs change when each leaf in ``seeds`` changes by its seed."""
    change, nodes = dict(seeds), in_order(outputs)
    powers = _powers(nodes)
    for node in nodes:
        if node.op in _FLAT or not any(operand in change for operand in node.operands):
            continue
        moves = [change.get(operand, ZERO) for operand in node.operands]
        if node.op == "where":
            change[node] = where(node.operands[0], moves[1], moves[2])
        elif node in powers:
            change[node] = where(equal(node, 0), 0, node * moves[0])
        else:
            change[node] = sum((p * m for p, m in zip(_partials(node), moves, strict=True)), ZERO)
    return [change.get(output, ZERO) for output in outputs]


def cotangents(
    outputs: Sequence[Expr], weights: Sequence[Expr], leaves: Sequence[Expr]
) -> list[Expr]:
    """The gradient of the weighted sum of the outputs, at a cost that ignores ``len(leaves)``."""
    pull: dict[Expr, Expr] = {}
    for output, weight in zip(outputs, weights, strict=True):
        pull[output] = pull.get(output, ZERO) + weight
    nodes = in_order(outputs)
    under_a_branch = _powers(nodes)
    for node in reversed(nodes):
        weight = pull.get(node, ZERO)
        if node.op in _FLAT or weight is ZERO:
            continue
        if node.op == "where":
            shares = [ZERO, where(node.operands[0], weight, 0), where(node.operands[0], 0, weight)]
        else:
            shares = [partial * weight for partial in _partials(node)]
        if node in under_a_branch:  # the branch not taken may be NaN, and must add nothing
            shares = [where(equal(weight, 0), 0, share) for share in shares]
        if node in under_a_branch or node.op == "where":
            under_a_branch.update(node.operands)
        for operand, share in zip(node.operands, shares, strict=True):
            pull[operand] = pull.get(operand, ZERO) + share
    return [pull.get(leaf, ZERO) for leaf in leaves]


def magnitudes(outputs: Sequence[Expr]) -> list[Expr]:
    """What the outputs would be if no terms cancelled. Rounding errors are relative to this."""
    size: dict[Expr, Expr] = {}
    for node in in_order(outputs):
        parts = [size[operand] for operand in node.operands]
        if node.op in ("add", "sub"):
            size[node] = parts[0] + parts[1]
        elif node.op == "mul":
            size[node] = parts[0] * parts[1]
        elif node.op == "div":
            size[node] = parts[0] * abs(ONE / node.operands[1])
        elif node.op == "where":
            size[node] = where(node.operands[0], parts[1], parts[2])
        else:
            size[node] = parts[0] if node.op in ("neg", "abs") else abs(node)
    return [size[output] for output in outputs]
