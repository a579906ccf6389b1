"""Tell when two kernels differ only in their names, and give one the names of the other."""

import copy
import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.instruction import VarAtomicity
from loopy.symbolic import Reduction
from pytools.tag import Tag

from loopwright.ir.domains import conditions_of
from loopwright.ir.interface import size_names
from loopwright.ir.linear import Expr, rewritten
from loopwright.ir.loops import in_order, loop_order
from loopwright.ir.polyhedra import Condition, Domain, Region, domain_inames, domain_parameters
from loopwright.ir.statements import Instruction, tests_in_order
from loopwright.ir.variables import Variable, variables_of

_STATEMENT_FIELDS = ("assignees", "expression", "atomicity", "synchronization_kind", "mem_kind")
_VARIABLE_FIELDS = (
    *("dtype", "shape", "dim_tags", "offset", "address_space", "is_input", "is_output"),
    *("alignment", "storage_shape", "read_only", "initializer"),
)


class Shape(NamedTuple):
    key: Hashable
    """Equal for kernels that compute the same, when their `names` and `ids` are paired in order."""
    names: tuple[str, ...]
    """Of loops and variables. Sizes are not among them, and must have the same names in both."""
    ids: tuple[str, ...]


def shape_of_kernel(knl: lp.LoopKernel) -> Shape:
    """For a flat kernel. One that holds C text, whose names cannot be followed, is like no other."""
    ids = {insn.id: at for at, insn in enumerate(knl.instructions)}
    spell = _Speller((knl.all_inames() | {variable.name for variable in variables_of(knl)}) - size_names(knl))
    places = {iname: at for at, iname in enumerate(loop_order(knl))}

    def statement(insn: Instruction) -> object:
        fields = [getattr(insn, name, None) for name in _STATEMENT_FIELDS]
        loops = (*in_order(insn.within_inames, places), *sorted(insn.within_inames - places.keys()))
        waits = frozenset(ids[id_] for id_ in insn.depends_on), frozenset((ids[i], s) for i, s in insn.no_sync_with)
        own = insn.id if isinstance(insn, lp.CInstruction) else None
        return type(insn), own, spell.all(loops), spell((*fields, tests_in_order(insn.predicates))), waits

    def condition(each: Condition) -> object:
        if each.slack is None:
            return spell(each.expr)
        return frozenset((spell(term), weight) for term, weight in each.slack.terms), each.slack.constant

    def points(domain: Domain) -> object:
        return frozenset(spell.all(domain_inames(domain))), frozenset(map(condition, conditions_of(domain)))

    def variable(each: Variable) -> object:
        fields = tuple(getattr(each, name, None) for name in _VARIABLE_FIELDS)
        return spell.name(each.name), type(each), spell(fields), spell.tags(each.tags)

    key: Hashable = (
        tuple(map(statement, knl.instructions)),
        frozenset(map(points, [*knl.domains, knl.assumptions])),
        frozenset(map(variable, variables_of(knl))),
        frozenset((spell.name(i), spell.tags(v.tags), knl.iname_slab_increments.get(i)) for i, v in knl.inames.items()),
        frozenset(map(spell.all, knl.loop_priority)),
        spell.tags(knl.tags),
    )
    return Shape(key, tuple(spell.numbers), tuple(ids))


class _Speller:
    """Makes values hashable, with a number for each of the `own` names, and with 1 and 1.0 kept apart."""

    def __init__(self, own: frozenset[str]) -> None:
        self._own, self.numbers = own, dict[str, int]()

    def name(self, name: str) -> int | str:
        return self.numbers.setdefault(name, len(self.numbers)) if name in self._own else name

    def all(self, names: Iterable[str]) -> tuple[int | str, ...]:
        return tuple(map(self.name, names))

    def tags(self, tags: Iterable[Tag]) -> object:
        """Those of other packages, such as pytato's, describe a program and change no code."""
        return frozenset(self(tag) for tag in tags if type(tag).__module__.startswith(("loopy.", "loopwright.")))

    def __call__(self, value: Any) -> object:
        if isinstance(value, p.Variable):
            return p.Variable, self.name(value.name)
        if isinstance(value, tuple):
            return tuple(map(self, value))
        if isinstance(value, Reduction):
            return Reduction, value.operation, self.all(value.inames), self(value.expr)
        if isinstance(value, VarAtomicity):
            return type(value), self.name(value.var_name), getattr(value, "ordering", 0), getattr(value, "scope", 0)
        if isinstance(value, p.ExpressionNode | Tag) and dataclasses.is_dataclass(value):
            parts = (getattr(value, field.name) for field in dataclasses.fields(value))
            is_tag = isinstance(value, Tag)
            return type(value), *(self.name(x) if is_tag and isinstance(x, str) else self(x) for x in parts)
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        return type(value), repr(value) if isinstance(value, float | complex | np.inexact) else value


def renamed(knl: lp.LoopKernel, names: Mapping[str, str], ids: Mapping[str, str]) -> lp.LoopKernel:
    """A flat kernel with other `names` for loops and variables, and other `ids` for statements, all at once."""
    names, ids = ({old: new for old, new in each.items() if old != new} for each in (names, ids))
    if not names and not ids:
        return knl

    def name(old: str) -> str:
        return names.get(old, old)

    def change(expr: Expr) -> Expr | None:
        if isinstance(expr, Reduction):
            body = rewritten(expr.expr, change)
            return Reduction(expr.operation, tuple(map(name, expr.inames)), body, expr.allow_simultaneous)
        return p.Variable(names[expr.name]) if isinstance(expr, p.Variable) and expr.name in names else None

    def tags(old: Iterable[Tag]) -> frozenset[Tag]:
        return frozenset(_with_names(tag, names) for tag in old)

    def statement(insn: Instruction) -> Instruction:
        changes: dict[str, Any] = {
            "id": ids.get(insn.id, insn.id),
            "within_inames": frozenset(map(name, insn.within_inames)),
            "depends_on": frozenset(ids.get(id_, id_) for id_ in insn.depends_on),
            "no_sync_with": frozenset((ids.get(id_, id_), scope) for id_, scope in insn.no_sync_with),
        }
        if atomicity := getattr(insn, "atomicity", ()):
            changes["atomicity"] = tuple(_on(name(kind.var_name), kind) for kind in atomicity)
        return insn.with_transformed_expressions(lambda expr: rewritten(expr, change)).copy(**changes)

    def points(domain: Domain) -> Domain:
        if names.keys().isdisjoint([*domain_inames(domain), *domain_parameters(domain)]):
            return domain
        return Region.of_domain(domain).renamed(names).to_domain([*map(name, domain_inames(domain))])

    def variable(old: Any) -> Any:
        new = {"name": name(old.name), "tags": tags(old.tags)}
        return old if new == {"name": old.name, "tags": old.tags} else old.copy(**new)

    slabs = knl.iname_slab_increments
    return knl.copy(
        instructions=list(map(statement, knl.instructions)),
        domains=list(map(points, knl.domains)),
        assumptions=Region.of_domain(knl.assumptions).renamed(names).to_assumptions(),
        inames={name(old): variable(iname) for old, iname in knl.inames.items()},
        args=list(map(variable, knl.args)),
        temporary_variables={name(old): variable(each) for old, each in knl.temporary_variables.items()},
        loop_priority=frozenset(tuple(map(name, chain)) for chain in knl.loop_priority),
        iname_slab_increments=type(slabs)({name(old): depths for old, depths in slabs.items()}),
        applied_iname_rewrites=(),
        tags=tags(knl.tags),
    )


def _with_names(tag: Tag, names: Mapping[str, str]) -> Tag:
    """Some of our tags name a loop or an array."""
    if not type(tag).__module__.startswith("loopwright."):
        return tag
    fields = {field.name: getattr(tag, field.name) for field in dataclasses.fields(tag)}
    return type(tag)(**{key: names.get(x, x) if isinstance(x, str) else x for key, x in fields.items()})


def _on(name: str, kind: VarAtomicity) -> VarAtomicity:
    other = copy.copy(kind)
    other.var_name = name
    return other
