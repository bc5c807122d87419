"""Run abbreviated code on symbols, to get one formula for each variable."""

import re
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial, reduce
from typing import Any

from lark import Lark, Token, Tree
from pharmpy.model.external.nonmem.records.parsers import CodeRecordParser, grammar_root

from ...compiler.expression import ONE, ZERO, Expr, apply, as_expr, load, maximum, minimum, where
from ...compiler.operations import ELEMENTWISE
from ..formulas import expand, simplified
from ..limits import DEEPEST
from .abbreviations import Abbreviations
from .stream import Record

_ADDITIONS = r"""
%extend not_expr: _lpar or_expr _rpar | lnot _lpar or_expr _rpar -> instruction_unary
%extend img: (min | max) _lpar real_expr (_sep real_expr)+ _rpar
min: MIN
max: MAX
MIN.2: /D?MIN1?(?=[ \t]*\()/
MAX.2: /D?MAX1?(?=[ \t]*\()/
"""
_SMALL = 2.8e-103
"""Where NONMEM's protected functions stop."""
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{f"{x}_op": partial(simplified, x) for x in ("add", "sub", "mul", "div", "pow", "neg")},
    **{x: partial(simplified, x) for x in ("eq", "ne", "lt", "le", "exp", "log", "sqrt", "abs")},
    **{x: partial(simplified, x) for x in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{"int": ELEMENTWISE["trunc"], "mod": ELEMENTWISE["fmod"], "phi": ELEMENTWISE["ndtr"]},
    **{"log10": ELEMENTWISE["log10"], "loggamma": ELEMENTWISE["lgamma"]},
    **{"min": lambda *x: reduce(minimum, x), "max": lambda *x: reduce(maximum, x)},
    "pos_op": lambda x: x,
    "gt": lambda a, b: simplified("lt", b, a),
    "ge": lambda a, b: simplified("le", b, a),
    "land": lambda a, b: where(a, b, 0),
    "lor": lambda a, b: where(a, 1, b),
    "lnot": lambda a: simplified("eq", a, ZERO),
    "pexp": lambda x: apply("exp", minimum(x, 100)),
    "plog": lambda x: apply("log", maximum(x, _SMALL)),
    "plog10": lambda x: ELEMENTWISE["log10"](maximum(x, _SMALL)),
    "psqrt": lambda x: maximum(x, 0) ** 0.5,
    "pdz": lambda x: 1 / where(abs(x) < _SMALL, _SMALL, x),
    "pzr": lambda x: where(abs(x) < _SMALL, _SMALL, x),
    "pnp": lambda x: maximum(x, _SMALL),
    "phe": lambda x: minimum(x, 100),
    "png": lambda x: maximum(x, 0),
}
_PROTECTED = {x: _FUNCTIONS[f"p{x}"] for x in ("exp", "log", "log10", "sqrt")}
_PROTECTED["div_op"] = lambda a, b: a / (b if b.op == "constant" else _FUNCTIONS["pzr"](b))
_RESERVED = re.compile(
    r"YLO|YUP|CTLO|CTUP|[XT]SCALE|PRED_IGNORE_DATA|RPTO|SKIP_|DV|"
    r"(A|A_U|THETA|ETA|EPS|OMEGA|SIGMA)\(.*"
)
"""Setting these changes the model in a way that is not supported."""
_WITHOUT_EFFECT = re.compile(
    r"^[ \t]*(?:(?:IF[ \t]*\(.*\)[ \t]*)?(?:(?:WRITE|OPEN|CLOSE|REWIND)[ \t]*\(|PRINT[ \t]*\*)"
    r'|"[ \t]*(?:(?:FIRST|MAIN|LAST|USE|COMMON|INTEGER|REAL|DOUBLE)\b|!|(?:IMAX|MXSTEP) *=)).*',
    re.M,
)
"""Statements that write a file, and verbatim code that declares a name or allows more steps."""
_PROTOCOLS = {"ONCE|IND|IR": 1, "OBS|TIME": 0, "NON|ADD|LAG": -2, "EVERY": -1, "COMRES": None}
_SYNONYMS = [
    (r"^ERR\(", "EPS("),
    (r"^A_INITIAL\(", "A_0("),
    (r"^(OMEGA|SIGMA)\((\d+)\)", r"\1(\2,\2)"),
]
_MOST_STATEMENTS = 50_000
_Scope = ChainMap[str, Expr]


@cache
def _parser() -> Lark:
    """Pharmpy's grammar, with MIN, MAX and conditions in brackets."""
    grammar = grammar_root / CodeRecordParser.grammar_filename
    options = CodeRecordParser.lark_options | {"propagate_positions": True}
    return Lark(grammar.read_text() + _ADDITIONS, source_path=str(grammar), **options)


def _parts(tree: Tree) -> list[Any]:
    return [x for x in tree.children if isinstance(x, Tree) and x.data != "empty_line"]


def _text(tree: Tree) -> str:
    return "".join(tree.scan_values(lambda x: isinstance(x, Token)))


class Program:
    """The variables, as the records that have been run leave them.

    A variable that is read before it is set is a ``"previous"`` leaf, and one that an IF leaves
    unset is a ``"kept"`` leaf. Both stand for its value at the data record before.
    """

    def __init__(
        self, known: Mapping[str, Expr], names: Abbreviations, ever: Callable[[Expr], bool]
    ) -> None:
        """``ever`` says whether a condition may hold at some record."""
        self.known = {**known, "ICALL": as_expr(2)}
        self.known |= dict.fromkeys(("NPDE_MODE", "COMACT", "PRED_IGNORE_DATA_TEST"), ZERO)
        self.names, self.ever, self.left = names, ever, _MOST_STATEMENTS
        self.functions = _FUNCTIONS | (_PROTECTED if names.protect else {})
        self.variables: _Scope = ChainMap()
        self.places: dict[str, tuple[Record, int]] = {}
        """Where each name is last set, or else first read."""
        self.individual: dict[str, None] = {}
        """The variables whose statements hold an ETA."""
        self.model_times: dict[Expr, Expr] = {}
        """What each MPAST stands for, which is known once ``$PK`` has run."""
        self.random, self.recursive, self.is_random = {"F"}, set[str](), False
        self.zeroed: set[str] = set()
        """The random variables that are 0 where no IF sets them, as NM-TRAN has it."""

    def refusal(self, name: str, problem: str) -> ValueError:
        record, line = self.places[name]
        return record.refusal(f"{name} {problem}", line)

    def run(self, records: list[Record]) -> dict[str, Expr]:
        """The variables that the records set."""
        self.variables = self.variables.new_child()
        for self.record in records:
            code = self.names.written_out(_WITHOUT_EFFECT.sub("", self.record.code))
            with self.record.parsing():
                self._execute(_parts(_parser().parse(code + "\n")), self.variables, 0)
        return self.variables.maps[0]  # type: ignore[return-value]

    def _execute(self, statements: list[Tree], scope: _Scope, depth: int) -> None:
        for tree in (_parts(x)[0] if x.data == "statement" else x for x in statements):
            refusal, self.left = partial(self.record.refusal, line=tree.meta.line), self.left - 1
            if self.left < 0:
                raise refusal(f"the code runs past the limit of {_MOST_STATEMENTS:,} statements.")
            if tree.data == "assignment":
                self._assign(tree, scope, depth)
            elif tree.data in ("logical_if", "block_if"):
                branches = [tree] if tree.data == "logical_if" else _parts(tree)[:-1]
                self._choose(iter(branches), scope, depth + 1)
            elif tree.data == "while":
                self._repeat(tree, scope, depth + 1)
            elif tree.data == "pseudo":
                self._set_protocol(tree, scope)
            elif tree.data == "exit":
                problem = "EXIT is not read, so the fit may go where it would turn NONMEM back."
                warnings.warn(str(refusal(problem)), stacklevel=2)
            else:
                what = "verbatim code" if tree.data == "verbatim" else tree.data.upper()
                raise refusal(f"{what} is not supported.")

    def _set_protocol(self, tree: Tree, scope: _Scope) -> None:
        """A phrase such as ``(ONLY OBSERVATIONS)`` stands for a value of CALLFL."""
        flags = [int(x) for x in re.findall(r"CALLFL *= *(-?\d)", _text(tree))]
        flags += [x for words, x in _PROTOCOLS.items() if re.search(words, _text(tree))]  # type: ignore[misc]
        if not flags:
            raise self.record.refusal("this calling protocol is not supported.", tree.meta.line)
        if flags[0] is not None:
            scope["CALLFL"], self.places["CALLFL"] = as_expr(flags[0]), (self.record, 1)

    def _repeat(self, tree: Tree, scope: _Scope, depth: int) -> None:
        """Unroll a DO WHILE, as far as any record takes it."""
        test, *body = _parts(tree)
        going = ONE
        for _ in range(DEEPEST):
            if not self.ever(going := where(going, self._evaluate(test, scope, 0), ZERO)):
                return
            self._execute(body, inner := scope.new_child(), depth)
            for name, value in inner.maps[0].items():
                scope[name] = where(going, value, scope.get(name, load("kept", name)))
        problem = f"a DO WHILE must end within {DEEPEST} rounds, by the data alone."
        raise self.record.refusal(problem, tree.meta.line)

    def _name(self, tree: Tree, scope: _Scope) -> str:
        """With a subscript that is a variable replaced by its value."""
        name = _text(tree)
        array, _, subscript = name.rstrip(")").partition("(")
        if name not in self.known and subscript in scope and scope[subscript].op == "constant":
            name = f"{array}({scope[subscript].value:g})"
        for old, new in _SYNONYMS:
            name = re.sub(old, new, name)
        return name

    def _assign(self, tree: Tree, scope: _Scope, depth: int) -> None:
        target, formula = _parts(tree)
        name, self.is_random = self._name(target, scope), False
        value = self._evaluate(formula, scope, 0)
        if name.partition("(")[0] in self.names.integers:
            (value,) = expand([ELEMENTWISE["trunc"](value)], {})
        scope[name], self.places[name] = value, (self.record, tree.meta.line)
        clock = name == "T" and self.record.name in ("PK", "DES")
        if clock or _RESERVED.fullmatch(name) or not re.fullmatch(r"\w+(\([\d,]+\))?", name):
            raise self.refusal(name, "cannot be set here: that is not supported.")
        if re.search(r"\bETA\(", _text(formula)):
            self.individual[name] = None
        if self.is_random and not name.startswith("COM("):
            self.random.add(name)
            self.zeroed.update([name] * (depth > 0 and name not in self.recursive))

    def _choose(self, branches: Iterator[Tree], scope: _Scope, depth: int) -> None:
        if (branch := next(branches, None)) is None:
            return
        if depth > DEEPEST:
            raise self.record.refusal(f"IFs nest deeper than {DEEPEST}.", branch.meta.line)
        body, yes, no = _parts(branch), scope.new_child(), scope.new_child()
        condition = ONE if branch.data == "block_if_else" else self._evaluate(body.pop(0), scope, 0)
        if condition is not ZERO:  # as in a block for simulation alone
            self._execute(body, yes, depth)
        if condition is not ONE:
            self._choose(branches, no, depth + 1)
        for name in {**yes.maps[0], **no.maps[0]}:
            unset = self.known.get(name, load("kept", name))
            scope[name] = where(condition, yes.get(name, unset), no.get(name, unset))

    def _evaluate(self, tree: Tree, scope: _Scope, depth: int) -> Expr:
        if depth > DEEPEST:
            raise self.record.refusal(f"this nests deeper than {DEEPEST}.", tree.meta.line)
        if tree.data == "number":
            return as_expr(float(_text(tree).replace("D", "E")))
        if tree.data == "symbol":
            return self._read(self._name(tree, scope), scope, tree.meta.line)
        parts = _parts(tree)
        if len(parts) == 1:
            return self._evaluate(parts[0], scope, depth + 1)
        function = parts.pop(1 if tree.data == "instruction_infix" else 0).data
        operands = [self._evaluate(part, scope, depth + 1) for part in parts]
        if function == "pow_op" and parts[0].data == "number" and _text(parts[0])[0] == "-":
            return -simplified("pow", -operands[0], operands[1])  # the grammar binds the sign first
        return self.functions[function](*operands)

    def _read(self, name: str, scope: _Scope, line: int) -> Expr:
        self.places.setdefault(name, (self.record, line))
        self.is_random |= name in self.random or name.startswith(("ETA(", "EPS(", "A("))
        self.recursive.update([name] * (name not in self.random))
        return scope.get(name, self.known.get(name, load("previous", name)))
