"""Where a kernel can be cut, and the kernel that some of its statements form on their own."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from pytools.graph import compute_sccs, compute_topological_order, reverse_graph

from loopwright.ir.domains import Domains, conditions_of
from loopwright.ir.graph import Flow
from loopwright.ir.interface import declared_offset, size_names, with_named_strides
from loopwright.ir.linear import names_in
from loopwright.ir.loops import bound_writers, kind_of
from loopwright.ir.polyhedra import Domain, Region, domain_inames, domain_parameters
from loopwright.ir.prepare import typed
from loopwright.ir.statements import Instruction, all_loops
from loopwright.ir.tags import Independent
from loopwright.ir.variables import Variable, dtype_of, variables_of


@dataclass(frozen=True)
class Block:
    """Statements that no cut can part: a nest, with whatever shares with it a value that cannot leave a launch."""

    statements: tuple[str, ...]
    needs: frozenset[int]
    """The blocks that it waits for, by their numbers."""


class Whole:
    """Of a flat kernel whose loop order is written out. Raises `InputError` if a dtype is missing."""

    def __init__(self, unit: lp.TranslationUnit) -> None:
        knl = with_named_strides(unit.default_entrypoint)
        is_typed = all(variable.dtype for variable in variables_of(knl))
        self._typed = knl if is_typed else typed(unit.with_kernel(knl)).default_entrypoint
        self.unit = unit.with_kernel(knl.copy(args=self._typed.args))
        self.knl = knl = self.unit.default_entrypoint
        self._domains, self._flow = Domains(knl), Flow(knl)
        self._homes = {iname: at for at, domain in enumerate(knl.domains) for iname in domain_inames(domain)}
        self._places = {name: at for at, name in enumerate(variable.name for variable in variables_of(knl))}
        self._turns = {insn.id: at for at, insn in enumerate(knl.instructions)}
        self._users = _index((name, insn.id) for insn in knl.instructions for name in insn.dependency_names())
        self._chains = _index((iname, chain) for chain in knl.loop_priority for iname in chain)
        has_wide_sizes = any(dtype_of(knl.arg_dict[name]).itemsize == 8 for name in size_names(knl))
        self._index_dtype = lp.to_loopy_type(np.int64) if has_wide_sizes else knl.index_dtype

    @cached_property
    def blocks(self) -> list[Block]:
        """Each comes after those that it waits for, and otherwise in the order of the kernel's text."""
        knl, bounds = self.knl, bound_writers(self.knl)
        is_parallel = any(kind_of(knl, iname).is_hardware for iname in knl.all_inames())
        held = {name for name in knl.temporary_variables if self._stays_in_launch(name, is_parallel)}
        graph: dict[Hashable, list[Hashable]] = defaultdict(list)
        for insn in knl.instructions:
            graph[insn.id] += insn.depends_on
            ties: list[Hashable] = [("name", name) for name in insn.within_inames | (held & insn.dependency_names())]
            ties += (id_ for iname in self._loops_of([insn]) for id_ in bounds[iname])
            for tie in ties:
                graph[insn.id].append(tie)
                graph[tie].append(insn.id)
        groups = [self._in_turn(id_ for id_ in group if isinstance(id_, str)) for group in compute_sccs(graph)]
        owner = {id_: group for group in groups for id_ in group}
        firsts = {id_: group[0] for id_, group in owner.items()}
        needs = {
            group[0]: {firsts[other] for id_ in group for other in knl.id_to_insn[id_].depends_on} - {group[0]}
            for group in groups
        }
        order = compute_topological_order(reverse_graph(needs), key=self._turns.__getitem__)
        numbers = {first: at for at, first in enumerate(order)}
        return [Block(owner[first], frozenset(map(numbers.__getitem__, needs[first]))) for first in order]

    def part(self, blocks: Iterable[int]) -> lp.TranslationUnit:
        """The kernel of some blocks. A temporary that other blocks use too becomes an argument."""
        knl, ids = self.knl, frozenset(id_ for at in blocks for id_ in self.blocks[at].statements)
        insns = [_within(knl.id_to_insn[id_], ids) for id_ in self._in_turn(ids)]
        loops = self._loops_of(insns)
        domains = [self._kept(knl.domains[at], loops) for at in sorted({self._homes[iname] for iname in loops})]
        names = set[str]().union(*(insn.dependency_names() for insn in insns), *map(domain_parameters, domains))
        names = names.union(*(_sizes_of(knl.get_var_descriptor(name)) for name in names if name in self._places))
        args, temporaries = [], {}
        for name in sorted(filter(self._places.__contains__, names), key=self._places.__getitem__):
            own = knl.temporary_variables.get(name)
            if own and (own.initializer is not None or self._users.get(name, ids) <= ids):
                temporaries[name] = own
            else:
                args.append(self._argument(name, ids))
        assumed = Region.of_domain(knl.assumptions)
        chains = {tuple(filter(loops.__contains__, chain)) for iname in loops for chain in self._chains.get(iname, ())}
        part = knl.copy(
            domains=domains or [Region.all_of([]).to_domain(())],
            instructions=insns,
            args=args,
            temporary_variables=temporaries,
            assumptions=assumed.without(assumed.all_names - names).to_assumptions(),
            loop_priority=frozenset(chain for chain in chains if len(chain) > 1),
            iname_slab_increments=type(slabs := knl.iname_slab_increments)({i: slabs[i] for i in loops if i in slabs}),
            applied_iname_rewrites=(),
            index_dtype=self._index_dtype,
            tags=frozenset(tag for tag in knl.tags if not isinstance(tag, Independent) or tag.name in names),
            name=f"{knl.name}_part",
        )
        return in_place_of(self.unit, part)

    def shared(self, name: str) -> lp.TemporaryVariable:
        """A temporary as it is when several launches use it."""
        return self._typed.temporary_variables[name].copy(address_space=lp.AddressSpace.GLOBAL)

    def _in_turn(self, ids: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(ids, key=self._turns.__getitem__))

    def _stays_in_launch(self, name: str, is_parallel: bool) -> bool:
        """A private integer or half has more bits than it would in memory, and each work-item has its own."""
        temporary = self._typed.temporary_variables[name]
        if name not in self._flow.writers:
            return False
        if name in self._domains.parameters or temporary.initializer is not None or temporary.storage_shape:
            return True
        dtype = dtype_of(temporary)
        is_exact = dtype.kind in "fc" and dtype.itemsize >= 4
        return temporary.address_space != lp.AddressSpace.GLOBAL and (is_parallel or not is_exact)

    def _loops_of(self, insns: Sequence[Instruction]) -> frozenset[str]:
        """Their own, and those that the domains of these name."""
        loops, found = all_loops(*insns), frozenset[str]()
        while loops != found:
            found = loops
            around = (name for iname in found for name in domain_parameters(self.knl.domains[self._homes[iname]]))
            loops = self._domains.coupled(found.union(filter(self._homes.__contains__, around)))
        return found

    def _kept(self, domain: Domain, loops: Collection[str]) -> Domain:
        """Without the loops and the parameters that have no bearing on `loops`."""
        inames, conditions = domain_inames(domain), conditions_of(domain)
        idle = set(domain_parameters(domain)).difference(*(condition.names for condition in conditions))
        if not idle and all(iname in loops for iname in inames):
            return domain
        others = {iname for iname in inames if iname not in loops}
        points = Region.all_of(condition.region for condition in conditions if others.isdisjoint(condition.names))
        return points.to_domain([iname for iname in inames if iname in loops])

    def _argument(self, name: str, ids: frozenset[str]) -> lp.KernelArgument:
        variable = self._typed.get_var_descriptor(name)
        if isinstance(variable, lp.ValueArg | lp.ConstantArg):
            return variable
        writers = {insn.id for insn in self._flow.writers.get(name, ())}
        is_output = not writers.isdisjoint(ids)
        is_input = not (is_output and writers <= ids) or bool(getattr(variable, "is_input", False))
        fields = {field: getattr(variable, field) for field in ("dtype", "shape", "dim_tags", "tags")}
        return lp.GlobalArg(name, **fields, offset=declared_offset(variable), is_input=is_input, is_output=is_output)


def in_place_of(unit: lp.TranslationUnit, knl: lp.LoopKernel) -> lp.TranslationUnit:
    """With another entry point, which may have another name and other arguments."""
    others = {name: function for name, function in unit.callables_table.items() if name not in unit.entrypoints}
    table = type(unit.callables_table)({**others, knl.name: lp.CallableKernel(knl)})
    return unit.copy(callables_table=table, entrypoints=frozenset([knl.name]))


def _index(pairs: Iterable[tuple[str, Any]]) -> Mapping[str, set[Any]]:
    found = defaultdict(set)
    for name, item in pairs:
        found[name].add(item)
    return dict(found)


def _within(insn: Instruction, ids: frozenset[str]) -> Instruction:
    excused = frozenset(pair for pair in insn.no_sync_with if pair[0] in ids)
    return insn.copy(depends_on=insn.depends_on & ids, depends_on_is_final=True, no_sync_with=excused)


def _sizes_of(variable: Variable) -> frozenset[str]:
    strides = (getattr(tag, "stride", None) for tag in getattr(variable, "dim_tags", None) or ())
    shape = getattr(variable, "shape", None)
    formulas = (*(shape if isinstance(shape, tuple) else ()), *strides, declared_offset(variable))
    return frozenset().union(*(names_in(each) for each in formulas if isinstance(each, p.ExpressionNode)))
