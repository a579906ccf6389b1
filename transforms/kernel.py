"""Questions about a kernel and small edits to it, which the steps share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.data import InameImplementationTag, parse_tag
from loopy.symbolic import Reduction
from pytools.tag import Tag

from loopwright.common.errors import IllegalStep, StepError, unknown
from loopwright.ir.linear import Arithmetic, Expr, Interval, in_bounds, is_integer, rewritten
from loopwright.ir.loops import Kind, in_order, kind_of, loop_order
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import accesses, children, loops_by_use, value_of
from loopwright.ir.tags import Lanes, Partials, Settled
from loopwright.ir.variables import Variable, declared_dtype, known_shape, variables_of

Names = str | Sequence[str]
"""A sequence of names, or one string with commas."""


def names_of(names: Names | None) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else () if names is None else names
    if not isinstance(listed, Iterable) or not all(isinstance(name, str) for name in listed):
        raise StepError(f"expected names, as a sequence or a string with commas, not {names!r}")
    return tuple(part.strip() for name in listed for part in name.split(",") if part.strip())


def loops_of(knl: lp.LoopKernel, names: Names | None) -> tuple[str, ...]:
    inames = names_of(names)
    for iname in inames:
        if iname not in knl.all_inames():
            raise StepError(unknown("loop", iname, knl.all_inames()))
        if inames.count(iname) > 1:
            raise StepError(f"loop {iname} is named twice")
    return inames


def loop_of(knl: lp.LoopKernel, name: str) -> str:
    inames = loops_of(knl, name)
    if len(inames) != 1:
        raise StepError(f"expected the name of one loop, not {name!r}")
    return inames[0]


def array_of(knl: lp.LoopKernel, name: str) -> Variable:
    """An array argument or temporary."""
    arrays = {v.name: v for v in variables_of(knl) if getattr(v, "shape", ()) != ()}
    if not isinstance(name, str) or name not in arrays:
        raise StepError(unknown("array", name, arrays))
    return arrays[name]


def needed_shape(variable: Variable) -> tuple[Arithmetic, ...]:
    if (shape := known_shape(variable)) is None:
        raise IllegalStep(f"{variable.name} needs a known shape")
    return shape


def count_of(what: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not is_integer(value):
        raise StepError(f"{what} must be an integer, not {value!r}")
    if not least <= value < 2**31:
        raise IllegalStep(f"{what} must be at least {least} and below 2**31, not {value}")
    return int(value)


def new_name(knl: lp.LoopKernel, wanted: str | None, default: str) -> str:
    """`wanted`, which must be free, or else a free name like `default`."""
    if wanted is None:
        return knl.get_var_name_generator()(default)
    if not isinstance(wanted, str) or not (wanted.isidentifier() and wanted.isascii()):
        raise StepError(f"{wanted!r} cannot be the name of a loop or a variable")
    if wanted in knl.all_variable_names():
        raise StepError(f"the name {wanted!r} is taken")
    return wanted


def summed_loops(knl: lp.LoopKernel) -> frozenset[str]:
    """The loops of the kernel's reductions."""
    return loops_by_use(knl)[1]


def has_narrow_values(knl: lp.LoopKernel) -> bool:
    """Whether loopy may infer a type of under 32 bits for some part of an expression. This infers no types."""
    dtypes = filter(None, map(declared_dtype, variables_of(knl)))
    return any(dtype.itemsize < 4 for dtype in dtypes) or any(_has_test(value_of(insn)) for insn in knl.instructions)


def _has_test(expr: Expr) -> bool:
    """Whether a condition serves as a value."""
    if isinstance(expr, p.Comparison | p.LogicalAnd | p.LogicalOr | p.LogicalNot):
        return True
    return any(map(_has_test, (expr.then, expr.else_) if isinstance(expr, p.If) else children(expr)))


def retagged(knl: lp.LoopKernel, iname: str, *tags: Tag | str | None) -> lp.LoopKernel:
    """With `tags` in place of whatever said how the loop runs."""
    kept = {tag for tag in knl.inames[iname].tags if not isinstance(tag, InameImplementationTag | Lanes | Partials)}
    parsed = {parse_tag(tag) if isinstance(tag, str) else tag for tag in tags if tag is not None}
    return knl.copy(inames={**knl.inames, iname: knl.inames[iname].copy(tags=frozenset(kept | parsed))})


def with_loop(knl: lp.LoopKernel, iname: str, ends: Interval, *tags: Tag | str | None) -> lp.LoopKernel:
    """Add a loop of constant bounds, in a domain of its own."""
    domain = Region.box({iname: ends}).to_domain([iname])
    return retagged(knl.copy(domains=[*knl.domains, domain]), iname, *tags)


def with_loops_over(knl: lp.LoopKernel, prefix: str, shape: Sequence[Expr]) -> tuple[lp.LoopKernel, list[str]]:
    """Add a loop over each axis of `shape`, named `prefix` and the axis. Lengths may depend on the sizes."""
    inames = []
    for axis, length in enumerate(shape):
        inames.append(iname := new_name(knl, None, f"{prefix}{axis}"))
        region = Region.where(p.LogicalAnd(in_bounds([p.Variable(iname)], [length])))
        if region is None:
            raise IllegalStep(f"the array's length {length} is not linear in the sizes")
        knl = knl.copy(domains=[*knl.domains, region.to_domain([iname])])
    return knl, inames


def barrier_after(
    id_: str, earlier: Iterable[str], inames: Iterable[str] = (), kind: str = "global"
) -> lp.BarrierInstruction:
    finals = {"depends_on_is_final": True, "within_inames_is_final": True}
    return lp.BarrierInstruction(
        id_,
        depends_on=frozenset(earlier),
        within_inames=frozenset(inames),
        synchronization_kind=kind,
        mem_kind="global",
        **finals,
    )


def pinned(knl: lp.LoopKernel, order: Sequence[str] | None = None, flat: lp.LoopKernel | None = None) -> lp.LoopKernel:
    """With loop priorities that leave nothing open, so that later transformations and loopy itself keep the order.

    `flat` is the kernel with its substitution rules expanded.
    """
    flat = flat or (lp.expand_subst(knl) if knl.substitutions else knl)
    order = loop_order(flat) if order is None else order
    placed = {iname: at for at, iname in enumerate(order) if kind_of(knl, iname) not in (Kind.TILE, Kind.LANES)}
    nests = {insn.within_inames for insn in flat.instructions}
    nests |= {access.inames for insn in flat.instructions if insn.reduction_inames() for access in accesses(insn)}
    chains = {in_order(nest, placed) for nest in nests}
    through = defaultdict(list)
    for chain in chains:
        for iname in chain:
            through[iname].append(set(chain))
    longest = (c for c in chains if len(c) > 1 and not any(set(c) < other for other in through[c[-1]]))
    return knl.copy(loop_priority=frozenset(longest), tags=knl.tags | ({Settled()} & flat.tags))


def with_partial_results(knl: lp.LoopKernel, inames: Sequence[str]) -> lp.LoopKernel:
    """Turn each ``sum((a, b), x)`` into ``sum(a, sum(b, x))``, where `a` are among `inames`."""

    def change(expr: Expr) -> Expr | None:
        if not isinstance(expr, Reduction):
            return None
        outer = tuple(iname for iname in expr.inames if iname in inames)
        inner = tuple(iname for iname in expr.inames if iname not in inames)
        if not outer or not inner:
            return None
        if expr.is_tuple_typed:
            raise IllegalStep(f"the reduction {expr.operation} has several results, and cannot be done in parts")
        body = Reduction(expr.operation, inner, rewritten(expr.expr, change), expr.allow_simultaneous)
        return Reduction(expr.operation, outer, body, expr.allow_simultaneous)

    insns = [insn.with_transformed_expressions(lambda expr: rewritten(expr, change)) for insn in knl.instructions]
    return knl.copy(instructions=insns)
