"""``exp`` and ``log`` in arithmetic that serves all lanes at once, good to two units of rounding.

The C library takes one lane at a time. Two operations exist only here: ``exponent_of`` gives the
11 exponent bits of a positive number, and ``with_exponent`` the power of 2 that has such bits.
"""

import math
from collections.abc import Callable, Sequence

from .expression import Expr, apply, as_expr, equal, where

_BIAS = 1023
# The first part ends in enough zeros that its product with an exponent is exact.
_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Estrin's scheme, whose products do not wait for one another."""
    terms = [as_expr(value) for value in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[::2], [*terms[1::2], as_expr(0)], strict=False)
        terms, x = [low + high * x for low, high in pairs], x * x
    return terms[0]


def _exp(x: Expr) -> Expr:
    held = where(x > -750, where(x < 710, x, 710), -750)
    twos = apply("floor", held * (1 / math.log(2)) + 0.5)
    rest = held - twos * _LOG_2[0] - twos * _LOG_2[1]
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(2, 14)])
    near = 1 + (rest + rest * rest * series)
    half = apply("floor", twos * 0.5)  # in two factors, each of which is within range
    first, second = (apply("with_exponent", k + _BIAS) for k in (half, twos - half))
    return where(equal(x, x), near * first * second, x)


def _log(x: Expr) -> Expr:
    """``x = 2 ** k (1 + f)``, and ``log(1 + f) = 2 atanh(f / (2 + f))``."""
    usual = (x > 0) * (x < math.inf)
    shift = where(x < 1, 64, -64)  # away from both ends of the range
    moved = where(usual, x, 1) * where(x < 1, 2.0**64, 2.0**-64)
    bits = apply("exponent_of", moved * math.sqrt(2))
    f = moved * apply("with_exponent", 2 * _BIAS - bits) - 1
    s, twos = f / (2 + f), bits - _BIAS - shift
    tail = s * s * _polynomial(s * s, [2 / k for k in range(3, 23, 2)])
    value = twos * _LOG_2[0] + (f - (s * (f - tail) - twos * _LOG_2[1]))
    return where(usual, value, where(equal(x, 0), -math.inf, where(x < 0, math.nan, x)))


ELEMENTARY: dict[str, Callable[[Expr], Expr]] = {"exp": _exp, "log": _log}
