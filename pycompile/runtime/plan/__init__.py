"""Plans: the steps that a graph becomes, as data. Only the compiler imports this package; a warm start does not."""

from __future__ import annotations

from pycompile.diagnostics.labels import PlanLabel
from pycompile.runtime.executable import PlanFunction, link
from pycompile.runtime.plan.encoding import encode
from pycompile.runtime.plan.program import Plan
from pycompile.runtime.plan.signature import Ownership, SizeParameter
from pycompile.symbolic.expr import Symbol, as_atom


def load_plan(plan: Plan, label: str, prelude: str, consuming: bool) -> PlanFunction:
    """A function that runs the plan, and can be stored. `consuming` is how its caller means to call it."""
    if consuming != (plan.signature.ownership is Ownership.CONSUMED):
        raise ValueError(f"{label} was planned for {plan.signature.ownership.value} arguments")
    named = PlanLabel(label)
    sizes = {at: as_atom(x.size) for at, x in enumerate(plan.signature.parameters) if isinstance(x, SizeParameter)}
    named.symbols = {atom: at for at, atom in sizes.items() if isinstance(atom, Symbol)}
    return link(encode(plan), named, prelude)
