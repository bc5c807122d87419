"""The form in which solver steps are handed to a code generator."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .expression import Expr, Scalar, as_expr, in_order, rows

_PART = 400


@dataclass(frozen=True, eq=False)
class Block:
    """Simultaneous assignments: each key is the load that would read the value back.

    Rows are counted from ``"work"``, the start of the workspace, or from ``"a"`` and ``"b"``, which
    each call places in it. ``"shared"`` holds the read-only values common to all subjects.
    """

    stores: Mapping[Expr, Expr]

    def schedule(self) -> Iterator[tuple[Expr, Expr | None]]:
        """``(node, None)`` computes a node, and ``(node, target)`` stores it."""
        nodes = in_order(self.stores.values())
        read = set(nodes)
        # Storing early keeps few values alive, but a row that is also read must wait.
        early: dict[Expr, list[Expr]] = {}
        for target, value in self.stores.items():
            if target not in read:
                early.setdefault(value, []).append(target)
        for node in nodes:
            yield node, None
            yield from ((node, target) for target in early.get(node, ()))
        yield from ((value, target) for target, value in self.stores.items() if target in read)

    def parts(self) -> list["Block"]:
        """Blocks that do the same in turn. The time to compile one grows faster than its length."""
        nodes = in_order(self.stores.values())
        if len(nodes) < 8 * _PART or any(x in self.stores for x in nodes):
            return [self]
        parts, seen, total = [dict[Expr, Expr]()], set[Expr](), 0
        for target, value in self.stores.items():
            if len(seen) > _PART:
                parts, seen, total = [*parts, {}], set(), total + len(seen)
            if total > 3 * len(nodes):  # they would repeat too much of each other's work
                return [self]
            parts[-1][target] = value
            seen.update(in_order([value]))
        return list(map(Block, parts))


class Sweep(Block):
    """Row operations from a table, for more of them than code could spell out.

    A line ``(target, source, factor, length)`` takes ``work[factor]`` times so many rows from
    ``source`` off those from ``target``. A negative factor divides them by ``work[-factor]``.
    It may keep the rows from ``first`` on in a form of its own, which only other sweeps can read:
    other blocks write the ``given`` rows, and read the ``wanted`` ones.
    """

    def __init__(self, table: np.ndarray, first: int, given: range, wanted: range) -> None:
        super().__init__({})
        self.table, self.first, self.given, self.wanted = table, first, given, wanted


class Call(NamedTuple):
    """Run a block ``repeats`` times, moving ``a`` and ``b`` on by ``stride`` rows each time."""

    block: Block
    a: int = 0
    b: int = 0
    repeats: int = 1
    stride: int = 1


Program = Sequence[Call]


def assign(stores: Mapping[Expr, Scalar], repeats: int = 1, first: int = 0) -> Call:
    """With ``repeats``, a loop in which ``load("a", row)`` runs over ``row + first`` onwards."""
    block = Block({target: as_expr(value) for target, value in stores.items()})
    return Call(block, first, first, repeats)


def function(outputs: Sequence[Expr]) -> Block:
    """A block that writes its outputs from ``b`` onwards."""
    return Block(dict(zip(rows("b", 0, len(outputs)), outputs, strict=True)))


def height(programs: Iterable[Program]) -> int:
    """How many rows of workspace the programs write to."""
    highest = 0
    for call in (call for program in programs for call in program):
        shift = (call.repeats - 1) * call.stride
        bases = {"work": 0, "a": call.a + shift, "b": call.b + shift}
        written = (bases[base] + row for base, row in (t.value for t in call.block.stores))
        highest = max(highest, max(written, default=0))
    return highest + 1
