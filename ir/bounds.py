"""The sizes at which a kernel's subscripts stay inside their arrays."""

from collections.abc import Collection

import loopy as lp
import pymbolic.primitives as p

from loopwright.common.errors import InputError
from loopwright.ir.domains import Domains
from loopwright.ir.linear import Expr, in_bounds, is_integer, names_in
from loopwright.ir.polyhedra import Condition, Region
from loopwright.ir.statements import accesses
from loopwright.ir.variables import shape_of


def safe_sizes(knl: lp.LoopKernel, sizes: Collection[str]) -> list[Condition]:
    """What the sizes of a flat kernel must satisfy. Raises `InputError` for a subscript that no sizes make safe.

    Only what isl can decide counts: a subscript, a condition or a loop bound that depends on data is taken on trust.
    """
    domains, found = Domains(knl), list[Condition]()
    known = domains.inames.union(sizes)
    natural = Region.exactly(p.LogicalAnd(tuple(p.Comparison(p.Variable(name), ">=", 0) for name in sorted(sizes))))
    usual = natural & domains.assumptions
    for insn in knl.instructions:
        for access in accesses(insn):
            shape = shape_of(knl, access.name)
            if not (access.index and access.is_exact and shape and len(shape) == len(access.index)):
                continue
            if all(_is_plainly_inside(domains, *pair) for pair in zip(access.index, shape, strict=True)):
                continue
            guards = Region.where(p.LogicalAnd(access.guards))
            if guards is None or not (runs := domains.region(access.inames) & guards & usual).names <= known:
                continue
            for index, length in zip(access.index, shape, strict=True):
                if length is None or not names_in((index, length)) <= known:
                    continue
                inside = Region.where(p.LogicalAnd(in_bounds([index], [length])))
                if inside is None or runs <= inside:
                    continue
                unsafe = (runs - inside).without(domains.inames)
                if runs.without(domains.inames) <= unsafe:
                    point = ", ".join(f"{name}={value}" for name, value in (runs - inside).sample().items())
                    raise InputError(
                        f"statement {insn.id} goes outside {access.name}: the index {index} is not within the length "
                        f"{length}{' at ' * bool(point)}{point}. Give {access.name} a shape that holds it."
                    )
                found += (natural - unsafe).conditions(natural)
    return list(dict.fromkeys(found))


def _is_plainly_inside(domains: Domains, index: Expr, length: Expr | None) -> bool:
    """For a loop of constant bounds along an axis of constant length, or an index that is data. This needs no sets."""
    ends = domains.interval(index.name) if isinstance(index, p.Variable) else None
    return isinstance(index, p.Subscript) or bool(ends and is_integer(length) and ends[0] >= 0 and ends[1] < length)
