"""Print programs of expressions as Python functions that numba can compile for a GPU thread."""

import math
from collections.abc import Callable
from typing import Any

from .expression import LIBRARY, Expr
from .operations import Untraceable
from .program import Block, Program, Sweep

_FORMS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"lt": "1.0 if {} < {} else 0.0", "le": "1.0 if {} <= {} else 0.0"},
    **{"eq": "1.0 if {} == {} else 0.0", "ne": "1.0 if {} != {} else 0.0"},
    **{"where": "{1} if {0} != 0.0 else {2}", "detach": "{}", "abs": "fabs({})"},
}
FUNCTIONS: dict[str, Any] = {f: getattr(math, f) for f in (*LIBRARY, "sqrt", "floor", "fabs")}


def _place(leaf: Expr) -> str:
    base, row = leaf.value
    if base == "shared":
        return f"shared[{row}]"
    return f"work[{row}]" if base == "work" else f"work[{base} + {row}]"


def _block_source(name: str, block: Block) -> list[str]:
    names: dict[Expr, str] = {}
    lines = [f"def {name}(work, shared, a, b):"]
    for index, (node, target) in enumerate(block.schedule()):
        if target is not None:
            lines.append(f"    {_place(target)} = {names[node]}")
            continue
        operands = [names[operand] for operand in node.operands]
        if node.op in ("constant", "load"):
            value = _place(node) if node.op == "load" else repr(node.value)
        elif node.op in _FORMS:
            value = _FORMS[node.op].format(*operands)
        else:
            value = f"{node.op}({', '.join(operands)})"
        names[node] = f"v{index}"
        lines.append(f"    v{index} = {value}")
    return [*lines, "    return"]


def device_function(program: Program, jit: Callable[..., Any]) -> Any:
    """``program(work, shared)``, where ``work`` is one thread's column of the workspace."""
    if any(isinstance(call.block, Sweep) for call in program):
        raise Untraceable("it factorises a matrix by a table of row operations")
    names = {block: f"block{i}" for i, block in enumerate({call.block: 0 for call in program})}
    lines = [
        line for block, name in names.items() for line in ["@jit", *_block_source(name, block)]
    ]
    lines += ["@jit", "def program(work, shared):"]
    for call in program:
        lines.append(f"    for i in range(0, {call.repeats * call.stride}, {call.stride}):")
        lines.append(f"        {names[call.block]}(work, shared, {call.a} + i, {call.b} + i)")
    namespace = {**FUNCTIONS, "jit": jit, "inf": math.inf, "nan": math.nan, "__name__": __name__}
    exec("\n".join(lines), namespace)
    return namespace["program"]
