"""``log p(point, classes | weights)`` of the populations, compiled with its exact derivatives.

It is the density of `Parametric.density`, written as expressions. The ``shared`` loads are the
weights and then any constants, ``own`` has a unit's inputs, and ``state`` is a point.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, partial, reduce
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..compiler.derivatives import cotangents
from ..compiler.expression import ONE, ZERO, Expr, apply, dot, in_order, load, maximum, rows, where
from ..compiler.mapping import Mapped
from ..compiler.operations import as_array
from ..population.shapes import Form

_exp, _log = (np.frompyfunc(lambda x, op=op: apply(op, x), 1, 1) for op in ("exp", "log"))
_FLAT = 0.01
"""The precision of a coordinate whose density the model gives, where that has no curvature."""


class Structure(NamedTuple):
    """Of one population: all that its code depends on."""

    weights: tuple[tuple[str, tuple[int, ...]], ...]
    """The name and shape of each group."""
    form: Form | int
    """That of a `Shape`, or the number of a `StandIn`'s components."""
    covariates: int
    classes: tuple[int, ...]


class Compiled(NamedTuple):
    live: Array
    """The weights that the density depends on, for which there are scores."""
    log_prob: Mapped
    gradient: Mapped
    quadratic: Mapped
    """The log density, its gradient in the point, and the components' mean precision."""
    scores: Mapped
    weighted: Mapped
    """The scores, summed over a unit's points with the weights in ``value``."""


@lru_cache(maxsize=128)
def compile_density(structures: tuple[Structure, ...], normal: int, size: int) -> Compiled:
    """The coordinates after the populations' are standard Normal up to ``normal``."""
    shared, own = (map(partial(load, base), count()) for base in ("shared", "own"))
    weights = [{name: _take(shared, *shape) for name, shape in x.weights} for x in structures]
    inputs = [np.cumsum([x.covariates, *x.classes]) for x in structures]
    odds = [
        [_take(shared, 1 + before, n) for before, n in zip(each, x.classes, strict=False)]
        for x, each in zip(structures, inputs, strict=True)
    ]
    every = [x for part in [*(w.values() for w in weights), *odds] for y in part for x in y.flat]
    point, first = as_array(rows("state", 0, size)), 0
    total, precision = ZERO, np.full((size, size), ZERO)
    for structure, w, choices in zip(structures, weights, odds, strict=True):
        given = _take(own, structure.covariates + sum(structure.classes))
        total += _classes(given, structure.covariates, choices)
        if isinstance(structure.form, Form):
            components = _shape(w, given, structure.form)
        else:
            components = _stand_in(w, given, structure.form, own, shared)
        part = slice(first, first := first + len(components[0][1]))
        bend = w if isinstance(structure.form, Form) and structure.form.skewed else None
        term, precision[part, part] = _mixture(point[part], components, bend)
        total += term
    for i in range(first, size):
        total += (point[i] * point[i] + math.log(2 * math.pi)) * -0.5 * (i < normal)
        precision[i, i] = ONE * (1 if i < normal else _FLAT)
    used = set(in_order([total]))
    live = [i for i, x in enumerate(every) if x in used]
    scores = cotangents([total], [ONE], [every[i] for i in live])
    gradient = tuple(cotangents([total], [ONE], [*point]))
    return Compiled(
        np.array(live, np.int64),
        Mapped((), ((total,),)),
        Mapped((), (gradient,)),
        Mapped((total, *gradient, *precision.flat)),
        Mapped((), (tuple(scores),)),
        Mapped(tuple(load("value", 0) * x for x in scores)),
    )


_Component = tuple[Expr, Array, Array]
"""Its log weight, mean and Cholesky factor."""


def _take(loads: Iterator[Expr], *shape: int) -> Array:
    return as_array([next(loads) for _ in range(math.prod(shape))]).reshape(shape)


def _times(vector: Array, matrix: Array) -> Array:
    return as_array([dot(vector, column) for column in matrix.T])


def _log_sum(terms: list[Expr]) -> Expr:
    if len(terms) == 1:
        return terms[0]
    top = apply("detach", reduce(maximum, terms))
    return top + _log(sum((_exp(x - top) for x in terms), ZERO))


def _classes(inputs: Array, covariates: int, odds: list[Array]) -> Expr:
    """As `class_log_probs`, for the classes that are one-hot in the inputs."""
    total, centred = ZERO, inputs[:covariates]
    for weight in odds:
        logits = weight[0] + _times(centred, weight[1:])
        log_probs, chosen = logits - _log_sum([*logits]), inputs[len(centred) :][: len(logits)]
        total += dot(chosen, log_probs)
        centred = np.concatenate([centred, chosen - _exp(log_probs)])
    return total


def _shape(w: dict[str, Array], inputs: Array, form: Form) -> list[_Component]:
    mean, size = w["mean"] + _times(inputs, w["slope"]), len(w["mean"])
    root = np.where(np.tri(size, k=-1, dtype=bool) & form.correlated, w["mix"], np.array(ZERO))
    np.fill_diagonal(root, _exp(w["log_sd"]))
    root = root * _exp(_times(inputs, w["fan"]) * 0.5)[:, None] if form.fanned else root
    total = _log_sum([ZERO, *w["logit"]])
    others = zip(w["logit"], w["offset"], w["stretch"], strict=True)
    return [(-total, mean, root)] + [
        (logit - total, mean + offset, root * _exp(stretch)[:, None])
        for logit, offset, stretch in others
    ]


def _stand_in(
    w: dict[str, Array], inputs: Array, number: int, own: Iterator[Expr], shared: Iterator[Expr]
) -> list[_Component]:
    size, factor = len(w["shift"]), _exp(w["stretch"])
    log_weights, means = _take(own, number), _take(own, number, size)
    centre, roots = _take(shared, size), _take(shared, number, size, size)
    shift = centre + w["shift"] + _times(inputs, w["slope"])
    roots = np.where(np.tri(size, dtype=bool), roots * factor[:, None], np.array(ZERO))
    return [*zip(log_weights, (means - centre) * factor + shift, roots, strict=True)]


def _mixture(
    point: Array, components: list[_Component], bend: dict[str, Array] | None
) -> tuple[Expr, Array]:
    terms, precisions, size = [], [], len(point)
    for log_weight, mean, root in components:
        away, volume = point - mean, ZERO
        if bend is not None:
            away, volume = _unbent(away, root, bend["skew"], _exp(bend["log_tail"]))
        white = _whitened(root, away)
        volume -= sum(_log(root.diagonal()), ZERO) + size * math.log(2 * math.pi) / 2
        terms.append(log_weight + volume - dot(white, white) * 0.5)
        columns = [_whitened(root, as_array(unit)) for unit in np.eye(size)]
        pairs = (sorted(pair) for pair in np.ndindex(size, size))
        precisions.append(as_array([dot(columns[i], columns[j]) for i, j in pairs]))
    total = _log_sum(terms)
    if len(terms) > 1:
        precisions = [_times(_exp(as_array(terms) - total), np.stack(precisions))]
    return total, precisions[0].reshape(size, size)


def _whitened(root: Array, away: Array) -> list[Expr]:
    white: list[Expr] = []
    for i, row in enumerate(root):
        white.append((away[i] - dot(white, row)) * (1 / row[i]))
    return white


def _unbent(away: Array, root: Array, skews: Array, tails: Array) -> tuple[Array, Expr]:
    """The Normal variable of `Density`, and the log Jacobian."""
    normal, volume = [], ZERO
    for x, row, skew, tail in zip(away, root, skews, tails, strict=True):
        sd = dot(row, row) ** 0.5
        v = x * (1 / (sd * tail))
        length, sign = (1 + v * v) ** 0.5, where(v < 0, -1, 1)
        angle = tail * sign * _log(sign * v + length) - skew
        rising, leaning = _exp(where(abs(angle) < 30, angle, 30 * sign)), _exp(skew)
        inverse = 1 / (leaning + 1 / leaning)
        normal.append((rising - 1 / rising + (leaning - 1 / leaning)) * (sd * inverse))
        volume += _log((rising + 1 / rising) * inverse / length)
    return as_array(normal), volume
