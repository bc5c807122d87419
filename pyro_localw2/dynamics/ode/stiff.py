"""Hairer and Wanner's RODAS4, an L-stable Rosenbrock method of order 4.

The Jacobian of a system with tangents is block triangular, with the state's own Jacobian all along
its diagonal, so one small factorisation serves every tangent.
"""

from collections import defaultdict

from ...compiler.derivatives import tangents
from ...compiler.expression import ONE, ZERO, dot, in_order, rows
from ...compiler.program import Block, Call, assign, function
from ..control import clock, conclude, each, refresh, slopes, step, time
from ..system import System
from . import sparse

# fmt: off
_GAMMA = 0.25
_NODES = (0.0, 0.386, 0.21, 0.63, 1.0, 1.0)
_TIME_WEIGHTS = (0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0)
_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
_STAGES = (
    (),
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _FIFTH,
    (*_FIFTH, 1.0),
)
_COUPLINGS = (
    (),
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
    (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
     -6.058818238834054),
)
_DENSE = (
    (10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823,
     1.025137723295662),
    (-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386,
     -6.594389125716872),
)
# fmt: on


def _matrix(system: System) -> sparse.Matrix:
    """``1 / (gamma step) - Jacobian``. Each column comes from the slopes that read its state."""
    rates = system.slopes[: system.layout.size]
    matrix, readers = {i: {i: 1 / (_GAMMA * step)} for i in range(len(rates))}, defaultdict(list)
    for i, slope in enumerate(rates):
        for node in in_order([slope]):
            readers[node].append(i)
    for j, leaf in enumerate(system.state):
        column = tangents([rates[i] for i in readers[leaf]], {leaf: ONE})
        for i, slope in zip(readers[leaf], column, strict=True):
            if slope is not ZERO:
                matrix[i][j] = matrix[i].get(j, ZERO) - slope
    return matrix


def _couple(system: System) -> Block:
    """Add to the tangents at ``b`` what the state's increment there does to their slopes."""
    size, increment = system.layout.size, rows("b", 0, system.layout.width)
    changes = tangents(system.slopes[size:], dict(zip(system.state, increment, strict=False)))
    return Block({x: x + change for x, change in zip(increment[size:], changes, strict=True)})


def attempt(system: System) -> list[Call] | None:
    """One step, or None if the system is too large and dense for this method."""
    at, drift = system.layout, system.layout.scratch
    if (factors := sparse.factors(_matrix(system), at.state, drift + at.width)) is None:
        return None
    (first, *k), couple = slopes(at), _couple(system)

    def solve(vector: int, count: int) -> list[Call]:
        if len(factors.solve) == 1:
            return [factors.solve[0]._replace(b=vector, repeats=count, stride=at.size)]
        return [x._replace(b=vector + i * at.size) for i in range(count) for x in factors.solve]

    program = [
        *refresh(system),
        *factors.factorise,
        Call(function(tangents(system.slopes, {clock: ONE})), at.state, drift),
        Call(system.noise_block, at.state, at.noise),
    ]
    for i in range(6):
        here = at.slopes + (i + 1) * at.width
        if i:
            program += [
                assign({each(at.stage): each(at.state) + dot(_STAGES[i], k)}, at.width),
                assign({clock: time + _NODES[i] * step}),
                Call(system.slope_block, at.stage, here),
            ]
        known = dot(_COUPLINGS[i], k) / step + _TIME_WEIGHTS[i] * step * each(drift)
        program += [
            assign({k[i]: (k[i] if i else first) + known}, at.width),
            assign({clock: time}),
            *solve(here, 1),
            Call(couple, at.state, here),
            *solve(here + at.size, len(system.directions)),
        ]
    bend, twist = (dot(weights, k) for weights in _DENSE)
    curve = [each(at.new) - each(at.state) + bend, twist - bend, -twist, ZERO]
    program.append(assign({each(at.new): each(at.stage) + k[5]}, at.width))
    return program + conclude(system, k[5], curve, lambda error: 1 / (error**0.5) ** 0.5, {})
