"""Turn programs of expressions into SIMD machine code, one subject to a lane.

This goes straight to numba's LLVM binding. A model then compiles in tens of milliseconds, and the
numba kernels that call it are the same for all models, so they are compiled once per installation.
"""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from .elementary import ELEMENTARY
from .expression import COMPARISONS, LIBRARY, Expr, in_order, load
from .layout import LANES, STEP
from .program import Block, Call, Program, Sweep

_VECTOR, _MASK, _INTEGERS = (f"<{LANES} x {kind}>" for kind in ("double", "i1", "i64"))
_SHIFTS = ("with_exponent", "exponent_of")
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}
_ATTRIBUTES = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'


def _splat(value: float) -> str:
    bits = struct.pack(">d", value).hex()
    return "<" + ", ".join([f"double 0x{bits}"] * LANES) + ">"


def _address(name: str, pointer: str, row: int) -> list[str]:
    return [
        f"{name}.row = getelementptr double, double* {pointer}, i64 {row * LANES}",
        f"{name}.at = bitcast double* {name}.row to {_VECTOR}*",
    ]


def _load(name: str, pointer: str, row: int) -> list[str]:
    if pointer != "%shared":
        read = f"{name} = load {_VECTOR}, {_VECTOR}* {name}.at, align 8"
        return [*_address(name, pointer, row), read]
    return [
        f"{name}.at = getelementptr double, double* %shared, i64 {row}",
        f"{name}.one = load double, double* {name}.at",
        f"{name}.first = insertelement {_VECTOR} undef, double {name}.one, i32 0",
        f"{name} = shufflevector {_VECTOR} {name}.first, {_VECTOR} undef, "
        f"<{LANES} x i32> zeroinitializer",
    ]


def _library_function(op: str) -> str:
    """A function that applies one of the C library's to every lane."""
    names = "xy" if op in ("pow", "atan2") else "x"
    parameters = ", ".join(f"{_VECTOR} %{name}" for name in names)
    lines = [f"define internal {_VECTOR} @lanes.{op}({parameters}) #0 {{"]
    for i in range(LANES):
        lines += [f"%{name}{i} = extractelement {_VECTOR} %{name}, i32 {i}" for name in names]
        lines.append(f"%s{i} = call double @{op}({', '.join(f'double %{n}{i}' for n in names)})")
        so_far = f"%r{i - 1}" if i else "undef"
        lines.append(f"%r{i} = insertelement {_VECTOR} {so_far}, double %s{i}, i32 {i}")
    declaration = f"declare double @{op}({', '.join(['double'] * len(names))})"
    return "\n".join([*lines, f"ret {_VECTOR} %r{LANES - 1}", "}", declaration])


def _elementary_function(op: str) -> str:
    block = Block({load("result", 0): ELEMENTARY[op](load("argument", 0))})
    *steps, _ = block.schedule()
    names, lines = {}, []
    for index, (node, _) in enumerate(steps):
        names[node] = "%x" if node.op == "load" else f"%v{index}"
        if node.op == "constant":
            names[node] = _splat(node.value)
        elif node.operands:
            lines += _instructions(names[node], node, [names[x] for x in node.operands])
    head = f"define internal {_VECTOR} @lanes.{op}({_VECTOR} %x) #0 {{"
    return "\n".join([head, *lines, f"ret {_VECTOR} {names[steps[-1][0]]}", "}"])


def _instructions(name: str, node: Expr, operands: Sequence[str]) -> list[str]:
    typed = ", ".join(f"{_VECTOR} {operand}" for operand in operands)
    if node.op in _ARITHMETIC:
        return [f"{name} = {_ARITHMETIC[node.op]} contract {_VECTOR} {', '.join(operands)}"]
    if node.op in COMPARISONS:
        return [
            f"{name}.is = fcmp {_PREDICATES[node.op]} {_VECTOR} {', '.join(operands)}",
            f"{name} = select {_MASK} {name}.is, {_VECTOR} {_splat(1)}, {_VECTOR} zeroinitializer",
        ]
    if node.op == "where":
        mask = f"{operands[0]}.is" if node.operands[0].op in COMPARISONS else f"{name}.if"
        return [
            f"{name}.if = fcmp une {_VECTOR} {operands[0]}, zeroinitializer",
            f"{name} = select {_MASK} {mask}, {_VECTOR} {operands[1]}, {_VECTOR} {operands[2]}",
        ]
    if node.op in _SHIFTS:
        bits = "<" + ", ".join(["i64 52"] * LANES) + ">"
        whole = [
            f"{name}.in = fptosi {typed} to <{LANES} x i32>",
            f"{name}.bits = zext <{LANES} x i32> {name}.in to {_INTEGERS}",
            f"{name}.out = shl {_INTEGERS} {name}.bits, {bits}",
            f"{name} = bitcast {_INTEGERS} {name}.out to {_VECTOR}",
        ]
        part = [
            f"{name}.bits = bitcast {typed} to {_INTEGERS}",
            f"{name}.in = lshr {_INTEGERS} {name}.bits, {bits}",
            f"{name}.out = trunc {_INTEGERS} {name}.in to <{LANES} x i32>",
            f"{name} = sitofp <{LANES} x i32> {name}.out to {_VECTOR}",
        ]
        return whole if node.op == "with_exponent" else part
    if node.op == "neg":
        return [f"{name} = fneg {typed}"]
    callee = f"llvm.{_INTRINSICS[node.op]}.v{LANES}f64" if node.op in _INTRINSICS else None
    return [f"{name} = call {_VECTOR} @{callee or 'lanes.' + node.op}({typed})"]


def _body(block: Block, tag: str) -> list[str]:
    """``tag`` keeps the names, and the pointers ``a`` and ``b``, of two copies apart."""
    pointers = {"work": "%work", "shared": "%shared", "a": f"%a{tag}", "b": f"%b{tag}"}
    names: dict[Expr, str] = {}
    lines = []
    for index, (node, target) in enumerate(block.schedule()):
        name = f"%v{tag}.{index}"
        if target is not None:
            lines += _address(name, pointers[target.value[0]], target.value[1])
            lines.append(f"store {_VECTOR} {names[node]}, {_VECTOR}* {name}.at, align 8")
        elif node.op == "constant":
            names[node] = _splat(node.value)
        elif node.op == "detach":
            names[node] = names[node.operands[0]]
        elif node.op == "load":
            names[node] = name
            lines += _load(name, pointers[node.value[0]], node.value[1])
        else:
            names[node] = name
            lines += _instructions(name, node, [names[operand] for operand in node.operands])
    return lines


def _loop(tag: str, start: str, stop: str, stride: int, body: list[str]) -> list[str]:
    """``%tag`` runs from ``start`` while it is below ``stop``."""
    lines = [f"br label %{tag}.in\n{tag}.in:\nbr label %{tag}.test\n{tag}.test:"]
    lines += [f"%{tag} = phi i64 [{start}, %{tag}.in], [%{tag}.next, %{tag}.on]"]
    lines += [f"%{tag}.more = icmp slt i64 %{tag}, {stop}"]
    lines += [f"br i1 %{tag}.more, label %{tag}.body, label %{tag}.out\n{tag}.body:", *body]
    lines += [f"br label %{tag}.on\n{tag}.on:\n%{tag}.next = add i64 %{tag}, {stride}"]
    return [*lines, f"br label %{tag}.test\n{tag}.out:"]


def _row_operations(table: str, size: int, lanes: int) -> list[str]:
    """Those of a `Sweep`, on ``%work`` with so many numbers in a row."""
    row, fields = f"<{lanes} x double>", ("target", "source", "signed", "length")
    lines = []
    for i, field in enumerate(fields):
        lines += [f"%at{i} = add i64 %line, {i}"]
        lines += [f"%p{i} = getelementptr i32, i32* {table}, i64 %at{i}"]
        lines += [f"%n{i} = load i32, i32* %p{i}", f"%{field} = sext i32 %n{i} to i64"]
    lines += ["%divides = icmp slt i64 %signed, 0", "%minus = sub i64 0, %signed"]
    lines += ["%factor = select i1 %divides, i64 %minus, i64 %signed"]
    lines += [f"%rows = bitcast double* %work to {row}*"]
    for field in ("target", "source", "factor"):
        lines += [f"%{field}.at = getelementptr {row}, {row}* %rows, i64 %{field}"]
    lines += [f"%f = load {row}, {row}* %factor.at, align 8"]

    def run(tag: str, start: str, stop: str, stride: int = 1) -> list[str]:
        kind, count = f"<{lanes * stride} x double>", lanes * stride
        mask = ", ".join(f"i32 {i % lanes}" for i in range(count))
        body = [f"%{tag}.f = shufflevector {row} %f, {row} undef, <{count} x i32> <{mask}>"]
        for x in (f"{tag}.target", f"{tag}.source"):
            body += [f"%{x}.row = getelementptr {row}, {row}* %{x[len(tag) + 1 :]}.at, i64 %{tag}"]
            body += [f"%{x}.at = bitcast {row}* %{x}.row to {kind}*"]
            body += [f"%{x} = load {kind}, {kind}* %{x}.at, align 8"]
        if tag == "div":
            body += [f"%div.new = fdiv {kind} %div.target, %div.f"]
        else:
            body += [f"%{tag}.part = fmul contract {kind} %{tag}.source, %{tag}.f"]
            body += [f"%{tag}.new = fsub contract {kind} %{tag}.target, %{tag}.part"]
        body += [f"store {kind} %{tag}.new, {kind}* %{tag}.target.at, align 8"]
        return _loop(tag, start, stop, stride, body)

    stride = LANES // lanes
    lines += [f"%whole = and i64 %length, {-stride}"]
    lines += ["br i1 %divides, label %divide, label %subtract\ndivide:"]
    lines += [*run("div", "0", "%length"), "br label %done\nsubtract:"]
    lines += [*run("sub", "0", "%whole", stride), *run("rest", "%whole", "%length")]
    return _loop("line", "0", str(size), 4, [*lines, "br label %done\ndone:"])


def _sweep(name: str, sweep: Sweep) -> str:
    """A subject who is alone has its rows packed, so that the vectors run along them instead."""
    data, kind = sweep.table.astype("=i4").tobytes().hex("\\"), f"[{4 * sweep.table.size} x i8]"
    table, size = f"bitcast ({kind}* @{name}.table to i32*)", sweep.table.size

    def move(tag: str, rows: range, source: str, target: str) -> list[str]:
        body = [f"%{tag}.index = mul i64 %{tag}, {LANES}"]
        body += [f"%{tag}.wide = getelementptr double, double* %work, i64 %{tag}.index"]
        body += [f"%{tag}.packed = getelementptr double, double* %packed, i64 %{tag}"]
        body += [f"%{tag}.x = load double, double* %{tag}.{source}"]
        body += [f"store double %{tag}.x, double* %{tag}.{target}"]
        return _loop(tag, str(rows.start), str(rows.stop), 1, body)

    lines = [*_load("%steps", "%work", STEP), f"%busy = fcmp une {_VECTOR} %steps, zeroinitializer"]
    lines += [f"%which = bitcast {_MASK} %busy to i{LANES}", f"%alone = icmp eq i{LANES} %which, 1"]
    lines += ["br i1 %alone, label %one, label %all\nall:"]
    lines += [f"call void @{name}.{LANES}(double* %work)\nret void\none:"]
    lines += [f"%packed = getelementptr double, double* %work, i64 {sweep.first * (LANES - 1)}"]
    lines += [*move("pack", sweep.given, "wide", "packed"), f"call void @{name}.1(double* %packed)"]
    lines += move("unpack", sweep.wanted, "packed", "wide")
    parts = [f'@{name}.table = internal constant {kind} c"\\{data}", align 4']
    for lanes in (1, LANES):
        operations = _row_operations(table, size, lanes)
        parts.append(_define(f"{name}.{lanes}", ["work"], operations, "internal"))
    return "\n".join([*parts, _define(name, ("work", "shared", "a", "b"), lines, "internal")])


def _call(i: int, call: Call, body: list[str]) -> list[str]:
    """A loop around the body, or straight code if it runs once."""
    lines, shift = [], "0"
    if call.repeats > 1:
        shift = f"%shift{i}"
        lines += [f"br label %before{i}", f"before{i}:", f"br label %loop{i}", f"loop{i}:"]
        lines += [f"{shift} = phi i64 [0, %before{i}], [%next{i}, %loop{i}]"]
    for base, row in (("a", call.a), ("b", call.b)):
        lines.append(f"%{base}{i}.row = add i64 {shift}, {row * LANES}")
        lines.append(f"%{base}{i} = getelementptr double, double* %work, i64 %{base}{i}.row")
    lines += body
    if call.repeats > 1:
        lines += [
            f"%next{i} = add i64 {shift}, {call.stride * LANES}",
            f"%more{i} = icmp slt i64 %next{i}, {call.repeats * call.stride * LANES}",
            f"br i1 %more{i}, label %loop{i}, label %after{i}",
            f"after{i}:",
        ]
    return lines


def _define(name: str, pointers: Sequence[str], lines: list[str], linkage: str = "") -> str:
    parameters = ", ".join(f"double* %{pointer}" for pointer in pointers)
    head = f"define {linkage} void @{name}({parameters}) #0 {{"
    return "\n".join([head, *lines, "ret void", "}"])


def _function(name: str, block: Block) -> str:
    pointers, parts = ("work", "shared", "a", "b"), block.parts()
    if len(parts) == 1:
        return _define(name, pointers, _body(block, ""), "internal")
    given = ", ".join(f"double* %{x}" for x in pointers)
    calls = [f"call void @{name}.{i}({given})" for i in range(len(parts))]
    bodies = (_body(part, "") for part in parts)
    functions = [_define(f"{name}.{i}", pointers, x, "internal") for i, x in enumerate(bodies)]
    return "\n".join([*functions, _define(name, pointers, calls, "internal")])


def _module(programs: Mapping[str, Program]) -> str:
    calls = {name: [c for c in program if c.repeats] for name, program in programs.items()}
    blocks = Counter(call.block for program in calls.values() for call in program)
    nodes = {block: in_order(block.stores.values()) for block in blocks}
    # Two inlined copies could round differently, and a subject would then feel its neighbours.
    apart = (b for b in blocks if blocks[b] > 1 or len(nodes[b]) > 80 or isinstance(b, Sweep))
    separate = {block: f"block{i}" for i, block in enumerate(apart)}
    parts = [
        _sweep(name, block) if isinstance(block, Sweep) else _function(name, block)
        for block, name in separate.items()
    ]
    for name, program in calls.items():
        lines = []
        for i, call in enumerate(program):
            pointers = f"double* %work, double* %shared, double* %a{i}, double* %b{i}"
            if call.block in separate:
                lines += _call(i, call, [f"call void @{separate[call.block]}({pointers})"])
            else:
                lines += _call(i, call, _body(call.block, str(i)))
        parts.append(_define(name, ("work", "shared"), lines))
    used = {node.op for block in blocks for node in nodes[block]}
    parts += [_library_function(op) for op in LIBRARY if op in used and op not in ELEMENTARY]
    parts += [_elementary_function(op) for op in ELEMENTARY if op in used]
    parts += [f"declare {_VECTOR} @llvm.{f}.v{LANES}f64({_VECTOR})" for f in _INTRINSICS.values()]
    return "\n".join([*parts, _ATTRIBUTES])


class Library:
    """Compiled programs. ``addresses`` point at ``void program(work, shared)`` while it lives."""

    def __init__(self, programs: Mapping[str, Program]) -> None:
        import llvmlite.binding as llvm
        from numba.core.compiler_lock import global_compiler_lock

        from .._kernel_cache import read, write

        source = _module(programs)
        with global_compiler_lock:  # LLVM's global context is not thread-safe
            machine, description = _host(llvm)
            code = read(description + source, ".o")
            if code is None:
                module = llvm.parse_assembly(source)
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                code = machine.emit_object(module)
                write(description + source, ".o", code)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.addresses = tuple(self._engine.get_function_address(name) for name in programs)


def _host(llvm: Any) -> tuple[Any, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every platform
        features = ""
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=1, codemodel="jitdefault", jit=True
    )
    return machine, f"{llvm.llvm_version_info} {triple} {cpu} {features}"
