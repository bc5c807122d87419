"""Tsitouras's explicit Runge-Kutta pair of orders 5 and 4, and its reverse for adjoints."""

from collections.abc import Sequence

from ...compiler.derivatives import cotangents
from ...compiler.expression import ZERO, Expr, dot, load, rows
from ...compiler.layout import PULL, SPREAD
from ...compiler.program import Call, assign
from ..control import clock, conclude, each, slopes, step, time
from ..system import System

# fmt: off
NODES = (0.0, 0.161, 0.327, 0.9, 0.9800255409045097, 1.0, 1.0)
STAGES = (
    (),
    (0.161,),
    (-0.008480655492356989, 0.335480655492357),
    (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
    (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
    (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
     -0.028269050394068383),
    (0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
     2.324710524099774),
)
ERRORS = (
    -0.00178001105222577714, -0.0008164344596567469, 0.007880878010261995, -0.1447110071732629,
    0.5823571654525552, -0.45808210592918697, 1 / 66,
)
# One row for each power of the step's fraction, from the first to the fourth.
DENSE = (
    (1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0),
    (-2.763706197274826, 0.1317, 3.9302962368947516, -12.411077166933676, 37.50931341651104,
     -27.896526289197286, 1.5),
    (2.9132554618219126, -0.2234, -5.941033872131505, 30.33818863028232, -88.1789048947664,
     65.09189467479366, -4.0),
    (-1.0530884977290216, 0.1017, 2.490627285651253, -16.548102889244902, 47.37952196281928,
     -34.87065786149661, 2.5),
)
# fmt: on


def _stage(system: System, i: int, target: int) -> list[Call]:
    at = system.layout
    return [
        assign({each(target): each(at.state) + step * dot(STAGES[i], slopes(at))}, at.width),
        assign({clock: time + NODES[i] * step}),
        Call(system.slope_block, target, at.slopes + i * at.width),
    ]


def _growth(error: Expr) -> Expr:
    # error ** (-3 / 16) is close to the ideal -1 / 5, and square roots are single instructions.
    fourth_root = (error**0.5) ** 0.5 + 1e-30
    return (fourth_root**0.5) ** 0.5 / fourth_root


def _gauge_stiffness(system: System) -> list[Call]:
    """The last two stages share a time, so their slopes differ by the Jacobian alone."""
    at, k = system.layout, slopes(system.layout)
    pull, spread = load("work", PULL), load("work", SPREAD)
    weight = 1 / (abs(each(at.new)) + 1e-6 * each(at.peak) + 1e-140)
    sums = {
        pull: pull + ((k[6] - k[5]) * weight) ** 2,
        spread: spread + ((each(at.new) - each(at.stage)) * weight) ** 2,
    }
    return [assign({pull: 0, spread: 0}), assign(sums, at.size)]


def attempt(system: System) -> list[Call]:
    """One step. The first slope is the last one of the step before."""
    at, k = system.layout, slopes(system.layout)
    curve = [step * dot(weights, k) for weights in DENSE]
    return [
        *(call for i in range(1, 6) for call in _stage(system, i, at.stage)),
        *_stage(system, 6, at.new),
        Call(system.noise_block, at.new, at.noise),
        *_gauge_stiffness(system),
        *conclude(system, step * dot(ERRORS, k), curve, _growth, {k[0]: k[6]}),
    ]


def reverse(system: System, leaves: Sequence[Expr]) -> list[Call]:
    """Pull gradients back through one step of a system without tangents.

    ``peak`` holds the gradient of the step's end and becomes that of its start, ``curve`` holds
    the gradients of the polynomial's coefficients, and those of ``leaves`` add up in ``scratch``.
    """
    at, size = system.layout, system.layout.size
    states = [at.scratch + len(leaves) + i * size for i in range(7)]
    pulls = [first + 7 * size for first in states]
    pulled = cotangents(system.slopes, rows("work", at.stage, size), [*system.state, *leaves])
    sums = rows("work", at.scratch, len(leaves))
    stores = dict(zip(rows("b", 0, size), pulled, strict=False))
    stores |= {total: total + share for total, share in zip(sums, pulled[size:], strict=True)}
    pull_back = assign(stores).block

    program = [call for i in range(7) for call in _stage(system, i, states[i])]
    for i in reversed(range(7)):
        weight = dot([row[i] for row in DENSE], [each(at.curve + p * size) for p in range(1, 5)])
        weight += dot([row[i] for row in STAGES[i + 1 :]], map(each, pulls[i + 1 :]))
        weight += each(at.peak) * STAGES[6][i] if i < 6 else ZERO
        program += [assign({each(at.stage): step * weight}, size)]
        program += [assign({clock: time + NODES[i] * step}), Call(pull_back, states[i], pulls[i])]
    total = sum(map(each, pulls), each(at.peak) + each(at.curve))
    return [*program, assign({each(at.peak): total}, size)]
