"""Finds, from its source, which of its pointers a Triton kernel may write through.

Each expression has *sources*: the parameters that it may be a pointer derived from. The order of statements is ignored,
and a function that is not known to be harmless is taken to write through all that it is given. A kernel that could make
a pointer from a number is refused, since no graph can know what memory that reaches.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import textwrap
import types
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import is_a, is_scalar
from pycompile.errors import Unsupported
from pycompile.records import NamedTuple

Sources = frozenset[str]
NONE: Sources = frozenset()

# Triton's functions and methods, by name. Any may give back a pointer, except for those that access memory.
LOADS = frozenset({"load", "load_tensor_descriptor"})
STORES = frozenset(  # through their first operand
    ["store", "store_tensor_descriptor", *[f"atomic_{name}" for name in "add and cas max min or xchg xor".split()]]
)
CASTS = frozenset({"to", "cast"})
EXTERNAL = frozenset({"inline_asm_elementwise", "extern_elementwise"})
HARMLESS = frozenset(
    "add advance arange assume broadcast broadcast_to cat clamp constexpr debug_barrier device_assert device_print dot "
    "dot_scaled expand_dims float full gather histogram int isinstance join len make_block_ptr make_tensor_descriptor "
    "max max_constancy max_contiguous maximum min minimum mul multiple_of num_programs permute print program_id range "
    "reshape split static_assert static_print static_range sub sum trans view where".split()
)
HARMLESS_MODULES = ("math", "language.standard", "language.random", "libdevice")
NO_POINTERS = frozenset({"element_ty", "shape", "numel"})  # attributes


class Summary(NamedTuple):
    """What a function may do with each of its parameters."""

    parameters: Sequence[str]
    written: Sources
    returned: Sources
    cast_to: Sources  # those to whose type it casts something


def is_tritons(value: object) -> bool:
    """Whether a class, a function or a module is part of Triton."""
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0] == "triton"


def _is_jitted(value: object) -> bool:
    """Whether it is a user's function under `triton.jit` or `triton.constexpr_function`."""
    function = getattr(value, "fn", None) if is_tritons(type(value)) else None
    return isinstance(function, types.FunctionType) and not is_tritons(function)


def _module_of(value: object) -> str:
    """That of one of Triton's functions or classes, or of a builtin. For anything else it is empty."""
    function = getattr(value, "fn", value) if is_tritons(type(value)) else value
    module = str(getattr(function, "__module__", ""))
    return module if is_tritons(function) or module in ("builtins", "math") else ""


def _name_of(callee: object) -> str:
    """The name by which the tables above know a function, if they may."""
    return getattr(callee, "__name__", "") if _module_of(callee) in ("builtins", "triton.language.core") else ""


def _refuse(name: str, cause: str) -> Unsupported:
    return Unsupported(f"the Triton kernel {name} {cause}", "Wrap it in a custom operator to keep it in the graph.")


def written_parameters(t: Trace, kernel: object, tensors: Iterable[str]) -> Sources:
    """Those of the `tensors`, which name parameters, that the kernel may write through. Its source is guarded."""
    summary = _Summaries(t).of(kernel)
    if not summary.cast_to.isdisjoint(tensors):
        raise _refuse(t.as_constant(t.call(getattr, kernel, "__name__")), "may make a pointer from a number")
    return summary.written.intersection(tensors)


class _Summaries:
    """Those of a kernel and of the functions that it calls."""

    def __init__(self, t: Trace) -> None:
        self.t = t
        self.known: dict[int, Summary | None] = {}  # None while it is being made

    def of(self, jitted: object) -> Summary:
        t = self.t
        function = t.realize(t.call(getattr, jitted, "fn"))
        if id(jitted) not in self.known:
            self.known[id(jitted)] = None
            # The interpreter's functions have no `src`. It reads the file too, and their code is guarded.
            source = t.as_constant(t.call(getattr, jitted, "src", None)) or inspect.getsource(function)
            [definition] = ast.parse(textwrap.dedent(source)).body
            assert isinstance(definition, ast.FunctionDef)
            self.known[id(jitted)] = _Flow(self, function, definition).summary()
        if (summary := self.known[id(jitted)]) is None:
            raise _refuse(function.__name__, "is recursive")
        return summary


class _Flow:
    """The sources of one function's variables, which grow until they hold for every order of its statements."""

    def __init__(self, summaries: _Summaries, function: types.FunctionType, definition: ast.FunctionDef) -> None:
        self.summaries = summaries
        self.t = summaries.t
        self.function = function
        self.definition = definition
        self.parameters = [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
        names = (node for part in definition.body for node in ast.walk(part) if isinstance(node, ast.Name))
        self.variables: defaultdict[str, Sources] = defaultdict(frozenset)
        self.variables |= {node.id: NONE for node in names if isinstance(node.ctx, ast.Store)}
        self.variables |= {node.arg: frozenset([node.arg]) for node in self.parameters}
        self.written = self.returned = self.cast_to = NONE

    def summary(self) -> Summary:
        annotations = " ".join(ast.unparse(x.annotation) for x in self.parameters if x.annotation)
        if "*" in annotations or "pointer_type" in annotations:
            raise self.refusal("may make a pointer from a number")
        signature = self.definition.args
        before = None
        while before != self.variables:
            before = dict(self.variables)
            self.union([*signature.defaults, *filter(None, signature.kw_defaults), *self.definition.body])
        positional = [node.arg for node in (*signature.posonlyargs, *signature.args)]
        return Summary(positional, self.written, self.returned, self.cast_to)

    def refusal(self, cause: str) -> Unsupported:
        return _refuse(self.function.__name__, cause)

    def union(self, nodes: Iterable[ast.AST]) -> Sources:
        return NONE.union(*map(self.visit, nodes))

    def visit(self, node: ast.AST) -> Sources:
        """Takes in a statement or an expression, and gives the sources of the latter."""
        if self.outer(node) is not MISSING:
            return NONE
        match node:
            case ast.Name(name):
                return self.variables[name]
            case ast.Call():
                return self.call(node)
            case ast.FunctionDef() | ast.Lambda() | ast.Import() | ast.ImportFrom():
                raise self.refusal("defines or imports something")
        sources = self.union(ast.iter_child_nodes(node))
        match node:
            case ast.Attribute(attr=name) if name in NO_POINTERS:
                return NONE
            case ast.Return():
                self.returned |= sources
            case ast.Assign(targets, value):
                self.assign(targets, value)
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.assign([target], value)
            case ast.For(target, value) | ast.comprehension(target, value) | ast.NamedExpr(target, value):
                self.assign([target], value)
            case ast.withitem(value, ast.expr() as target):
                self.assign([target], value)
        return sources

    def assign(self, targets: Sequence[ast.AST], value: ast.expr) -> None:
        sources = self.visit(value)
        for node in (node for target in targets for node in ast.walk(target)):
            if isinstance(node, ast.Name) and node.id in self.variables:
                self.variables[node.id] |= sources

    def call(self, node: ast.Call) -> Sources:
        callee = self.outer(node.func)
        operands = [self.visit(argument) for argument in node.args]
        keywords = {keyword.arg: self.visit(keyword.value) for keyword in node.keywords}
        if callee is MISSING:  # a method, or a function in a variable
            operands.insert(0, self.visit(node.func))
        given = NONE.union(*operands, *keywords.values())
        if None in keywords or any(isinstance(argument, ast.Starred) for argument in node.args):
            operands, keywords = [], {None: given}  # any of them may be anywhere

        if _is_jitted(callee):
            summary = self.summaries.of(callee)
            bound = dict(zip(summary.parameters, operands, strict=False)) | keywords
            unbound = NONE.union(*operands[len(summary.parameters) :], bound.get(None, NONE))
            written, returned, cast_to = (
                NONE.union(*[bound.get(name, unbound) for name in names]) for names in summary[1:]
            )
            self.written |= written
            self.cast_to |= cast_to
            return returned

        name = getattr(node.func, "attr", "") if callee is MISSING else _name_of(callee)
        if name in EXTERNAL and "is_pure=True" not in map(ast.unparse, node.keywords):
            raise self.refusal("has assembly or external code that may have side effects")
        if name in STORES:
            self.written |= operands[0] if operands else given
        elif name in CASTS:
            self.cast_to |= NONE.union(*operands[1:], *keywords.values())
        elif name not in LOADS | HARMLESS and not _module_of(callee).endswith(HARMLESS_MODULES):
            self.written |= given
        return NONE if name in LOADS | STORES else given

    def outer(self, node: ast.AST) -> Any:
        """What a name from outside the function means, or an attribute of such a module. Otherwise `MISSING`."""
        t = self.t
        if isinstance(node, ast.Name) and node.id not in self.variables:
            value = self.look_up(node.id)
        elif isinstance(node, ast.Attribute) and is_a(module := self.outer(node.value), types.ModuleType):
            value = getattr(module, node.attr, None) if is_tritons(module) else t.call(getattr, module, node.attr, None)
        else:
            return MISSING
        value = t.realize(value)
        if is_tritons(type(value)) and type(value).__name__ == "constexpr":
            value = t.realize(t.call(getattr, value, "value"))
        self.check(value, ast.unparse(node))
        return value

    def look_up(self, name: str) -> object:
        heap = self.t.heap
        free = self.function.__code__.co_freevars
        if name in free:
            value = heap.cell(heap.realize(heap.realize(heap.field(self.function, "__closure__"))[free.index(name)]))
        else:
            value = heap.entry(heap.realize(heap.field(self.function, "__globals__")), name)
        return getattr(builtins, name, None) if value is MISSING else value

    def check(self, value: object, name: str) -> None:
        """Refuses what could hide a pointer's type, or code that this does not see."""
        kind = value if isinstance(value, type) else type(value)
        if kind.__name__ == "pointer_type":
            raise self.refusal("may make a pointer from a number")
        if _is_jitted(value):
            self.summaries.of(value)
        elif type(value) is tuple:
            for item in value:
                self.check(self.t.realize(item), name)
        elif not (is_scalar(value) or is_a(value, types.ModuleType) or is_tritons(kind) or _module_of(value)):
            raise self.refusal(f"uses {name}, whose effects are not known")
