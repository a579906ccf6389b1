"""Replace each call of a kernel by that kernel's statements.

loopy's own inliner starts every slice at zero, confuses a callee's sizes with the caller's, and works out a scalar
argument anew at each use. The new names are those that it would give, since saved steps refer to them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.function_interface import get_kw_pos_association
from loopy.symbolic import LinearSubscript, SubArrayRef

from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains, limit, sides
from loopwright.ir.linear import Expr, Linear, names_in, rewritten, substituted
from loopwright.ir.polyhedra import Domain, Region, domain_inames, domain_parameters, is_quasi_affine
from loopwright.ir.statements import Instruction, array_name, with_explicit_dependencies
from loopwright.ir.variables import declared_dtype, shape_of


def has_callees(unit: lp.TranslationUnit) -> bool:
    return sum(isinstance(function, lp.CallableKernel) for function in unit.callables_table.values()) > 1


def inlined(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """With one kernel, whose rules are expanded and whose dependencies are explicit."""
    entry, table = unit.default_entrypoint.name, unit.callables_table
    kernels = {
        name: with_explicit_dependencies(function.subkernel)
        for name, function in table.items()
        if isinstance(function, lp.CallableKernel)
    }
    for name in [name for name in kernels if name != entry]:
        callee = kernels.pop(name)
        if _calls_of(callee, name):
            raise BuildError(f"the kernel {name} calls itself")
        for other, caller in kernels.items():
            for call in _calls_of(caller, name):
                kernels[other] = _Call(kernels[other], call.id, callee).inlined()
    functions = {name: function for name, function in table.items() if not isinstance(function, lp.CallableKernel)}
    return unit.copy(callables_table=type(table)({**functions, entry: lp.CallableKernel(kernels[entry])}))


def _calls_of(knl: lp.LoopKernel, name: object) -> list[lp.CallInstruction]:
    calls = (insn for insn in knl.instructions if isinstance(insn, lp.CallInstruction))
    return [call for call in calls if getattr(getattr(call.expression, "function", None), "name", None) == name]


class _Call:
    def __init__(self, caller: lp.LoopKernel, id_: str, callee: lp.LoopKernel) -> None:
        self.caller, self.callee, self.call = caller, callee, caller.id_to_insn[id_]
        label, self.new_name = callee.name[:4] + "_", caller.get_var_name_generator()
        new_id = caller.get_instruction_id_generator()
        self.new_name.add_names(callee.all_variable_names(), conflicting_ok=True)
        new_id.add_names(callee.all_variable_names(), conflicting_ok=True)
        self.names = {
            name: self.new_name(label + name) for name in sorted({*callee.inames, *callee.temporary_variables})
        }
        self.ids = {insn.id: new_id(label + insn.id) for insn in callee.instructions}
        self.start = new_id(label + "_start")
        self.values: dict[str, Expr] = {old: p.Variable(new) for old, new in self.names.items()}
        self.slices: dict[str, SubArrayRef] = {}
        self.opening: list[Instruction] = []
        """The statements that work out the scalar arguments."""
        for name, passed in self._passed().items():
            if isinstance(passed, SubArrayRef):
                self.slices[name] = self._from_zero(name, passed)
            elif not isinstance(callee.arg_dict[name], lp.ValueArg):
                raise BuildError(f"{callee.name} takes an array for {name}, and statement {id_} passes {passed}")
            elif self._is_fixed(passed):
                self.values[name] = passed
            else:
                self.values[name] = held = p.Variable(self.new_name(label + name))
                self.opening.append(self._beside_call(lp.Assignment(held, passed, new_id(label + name))))

    def _passed(self) -> dict[str, Expr]:
        _, names = get_kw_pos_association(self.callee)
        given = dict(enumerate(self.call.expression.parameters))
        given |= {-1 - at: assignee for at, assignee in enumerate(self.call.assignees)}
        if given.keys() != names.keys():
            inputs = sum(at >= 0 for at in names)
            raise BuildError(
                f"{self.callee.name} takes {inputs} argument(s) and gives {len(names) - inputs} result(s), which "
                f"statement {self.call.id} does not match"
            )
        return {names[at]: passed for at, passed in given.items()}

    def _is_fixed(self, expr: Expr) -> bool:
        """Whether a scalar argument is the same, in value and type, wherever the callee may use it."""
        scalars = {arg.name: declared_dtype(arg) for arg in self.caller.args if isinstance(arg, lp.ValueArg)}
        if not names_in(expr) <= {*self.caller.inames, *scalars}:
            return False
        are_whole = all(getattr(scalars.get(name), "kind", "i") == "i" for name in names_in(expr))
        return isinstance(expr, p.Variable) or (are_whole and is_quasi_affine(expr))

    def _from_zero(self, name: str, part: SubArrayRef) -> SubArrayRef:
        shape, loops = shape_of(self.callee, name), [swept.name for swept in part.swept_inames]
        if isinstance(self.callee.arg_dict[name], lp.ValueArg) or (shape is not None and len(shape) != len(loops)):
            takes = "a scalar" if isinstance(self.callee.arg_dict[name], lp.ValueArg) else f"{len(shape or ())} axes"
            raise BuildError(f"{self.callee.name} takes {takes} for {name}, and statement {self.call.id} passes {part}")
        domains = Domains(self.caller)
        lower = {loop: sides(domains.region([loop]), loop)[0] for loop in loops}
        shifted = {loop: (Linear.of(loop) + limit(side, loop)).expr for loop, side in lower.items() if side}
        return SubArrayRef(
            part.swept_inames, p.Subscript(part.subscript.aggregate, substituted(part.subscript.index, shifted))
        )

    def _translated(self, expr: Expr) -> Expr:
        """An expression of the callee's, in the caller's names."""

        def change(part: Expr) -> Expr | None:
            if isinstance(part, p.Call):
                return p.Call(part.function, tuple(map(self._translated, part.parameters)))
            if isinstance(part, p.Variable):
                return self._element(part.name, ()) if part.name in self.slices else self.values.get(part.name)
            if isinstance(part, SubArrayRef):
                element = self._translated(part.subscript)
                element = p.Subscript(element, ()) if isinstance(element, p.Variable) else element
                return SubArrayRef(self._translated(part.swept_inames), element)  # type: ignore[arg-type]
            if isinstance(part, p.Subscript | LinearSubscript) and array_name(part) in self.slices:
                index = part.index if isinstance(part.index, tuple) else (part.index,)
                return self._element(array_name(part), tuple(map(self._translated, index)))
            return None

        return rewritten(expr, change)

    def _element(self, name: str, index: Sequence[Expr]) -> Expr:
        loops, element = self.slices[name].swept_inames, self.slices[name].subscript
        if len(index) != len(loops):
            raise BuildError(
                f"{self.callee.name} uses {name} with {len(index)} indices, and is passed {len(loops)} axes"
            )
        inside = substituted(element.index_tuple, {loop.name: at for loop, at in zip(loops, index, strict=True)})
        return p.Subscript(element.aggregate, inside) if inside else element.aggregate

    def _variable(self, name: str) -> str:
        """The caller's variable that stands for one of the callee's."""
        return array_name(self.slices[name].subscript) if name in self.slices else self.names.get(name, name)

    def _beside_call(self, insn: Instruction) -> Instruction:
        """In the loops and the groups of the call, and under its conditions."""
        call = self.call
        return insn.copy(
            within_inames=insn.within_inames | call.within_inames,
            within_inames_is_final=True,
            depends_on=insn.depends_on or call.depends_on,
            depends_on_is_final=True,
            predicates=insn.predicates | call.predicates,
            no_sync_with=insn.no_sync_with | call.no_sync_with,
            groups=insn.groups | call.groups,
            conflicts_with_groups=insn.conflicts_with_groups | call.conflicts_with_groups,
            priority=insn.priority + call.priority,
            tags=insn.tags | call.tags,
        )

    def _statement(self, insn: Instruction) -> Instruction:
        insn = self._with_our_names(insn) if isinstance(insn, lp.CInstruction) else insn
        moved = insn.with_transformed_expressions(self._translated).copy(
            id=self.ids[insn.id],
            within_inames=frozenset(self.names[iname] for iname in insn.within_inames),
            depends_on=frozenset([self.start, *(self.ids[id_] for id_ in insn.depends_on)]),
            no_sync_with=frozenset((self.ids[id_], scope) for id_, scope in insn.no_sync_with),
            groups=frozenset(f"{self.start}_{group}" for group in insn.groups),
            conflicts_with_groups=frozenset(f"{self.start}_{group}" for group in insn.conflicts_with_groups),
        )
        if isinstance(moved, lp.Assignment):
            moved = moved.copy(atomicity=tuple(type(kind)(self._variable(kind.var_name)) for kind in moved.atomicity))
        return self._beside_call(moved)

    def _with_our_names(self, insn: lp.CInstruction) -> lp.CInstruction:
        """Its C knows an array by a pointer, so it can be given only the start of one whose axes are the callee's."""
        own, counters = {name for name, _ in insn.iname_exprs}, list(insn.iname_exprs)

        def renamed(word: re.Match[str]) -> str:
            name, value = word[0], self.values.get(word[0])
            if name in self.slices:
                part = self.slices[name]
                if part.subscript.index_tuple != part.swept_inames or len(part.swept_inames) > 1:
                    raise BuildError(
                        f"the C code in {self.callee.name} uses {name}, so it cannot be passed the slice {part}"
                    )
                return self._variable(name)
            if name in own or value is None:
                return name
            if isinstance(value, p.Variable):
                return value.name
            own.add(name)
            counters.append((name, p.Variable(name)))
            return name

        code = re.sub(r"(?<![\w.])[A-Za-z_]\w*", renamed, insn.code)
        read = frozenset().union(
            *(names_in(self.values.get(name, p.Variable(self._variable(name)))) for name in insn.read_variables)
        )
        return insn.copy(code=code, iname_exprs=counters, read_variables=read)

    def _in_our_names(self, domain: Domain) -> Region:
        region = Region.of_domain(domain)
        old = sorted(region.all_names & self.values.keys())
        ties = (Region.exactly(p.Comparison(p.Variable(f"<{name}>"), "==", self.values[name])) for name in old)
        region = Region.all_of([region.renamed({name: f"<{name}>" for name in old}), *ties])
        return region.without({f"<{name}>" for name in old})

    def _typed_results(self) -> dict[str, lp.KernelArgument | lp.TemporaryVariable]:
        """An untyped variable that takes a result has the type that the callee declares for it."""
        pairs = (
            (self.caller.get_var_descriptor(self._variable(name)), self.callee.arg_dict[name]) for name in self.slices
        )
        return {
            ours.name: ours.copy(dtype=theirs.dtype)
            for ours, theirs in pairs
            if ours.dtype is None and theirs.is_output and not (theirs.is_input or getattr(ours, "is_input", False))
        }

    def inlined(self) -> lp.LoopKernel:
        caller, callee, call, names = self.caller, self.callee, self.call, self.names
        earlier = frozenset(insn.id for insn in self.opening)
        start = self._beside_call(lp.NoOpInstruction(id=self.start, depends_on=earlier))
        body = [*self.opening, start, *map(self._statement, callee.instructions)]
        end = self._beside_call(lp.NoOpInstruction(id=call.id, depends_on=frozenset(insn.id for insn in body)))

        def excused(insn: Instruction) -> Instruction:
            scopes = [scope for id_, scope in insn.no_sync_with if id_ == call.id]
            more = {(other.id, scope) for other in body for scope in scopes}
            return insn.copy(no_sync_with=insn.no_sync_with | more, depends_on_is_final=True)

        insns = [new for insn in caller.instructions for new in ([*body, end] if insn is call else [excused(insn)])]
        typed = self._typed_results()
        temporaries = {name: typed.get(name, old) for name, old in caller.temporary_variables.items()}
        temporaries |= {insn.assignee_name: lp.TemporaryVariable(insn.assignee_name, shape=()) for insn in self.opening}
        for name, old in callee.temporary_variables.items():
            base = old.base_storage and names.get(old.base_storage, f"{self.start}_{old.base_storage}")
            temporaries[names[name]] = old.map_exprs(self._translated).copy(name=names[name], base_storage=base)

        added = [self._in_our_names(d).to_domain([names[i] for i in domain_inames(d)]) for d in callee.domains]
        assumed = self._in_our_names(callee.assumptions)
        is_checkable = assumed.names and assumed.names <= caller.arg_dict.keys() and not call.predicates
        renamed = {names[name]: iname.copy(name=names[name]) for name, iname in callee.inames.items()}
        merged = caller.copy(
            args=[typed.get(arg.name, arg) for arg in caller.args],
            instructions=insns,
            temporary_variables=temporaries,
            domains=_as_tree(caller, added, {insn.assignee_var_names(): insn.within_inames for insn in insns}),
            inames={**caller.inames, **renamed},
            assumptions=(Region.of_domain(caller.assumptions) & assumed).to_assumptions()
            if is_checkable
            else caller.assumptions,
            loop_priority=caller.loop_priority | {tuple(names[i] for i in chain) for chain in callee.loop_priority},
            iname_slab_increments=type(caller.iname_slab_increments)(
                {**caller.iname_slab_increments, **{names[i]: ends for i, ends in callee.iname_slab_increments.items()}}
            ),
            preambles=(*caller.preambles, *callee.preambles),
            preamble_generators=(*caller.preamble_generators, *callee.preamble_generators),
            symbol_manglers=(*caller.symbol_manglers, *callee.symbol_manglers),
            state=min(caller.state, callee.state),
        )
        return lp.remove_unused_inames(merged, call.sub_array_ref_inames())


def _as_tree(
    caller: lp.LoopKernel, added: Sequence[Domain], loops: Mapping[Sequence[str], frozenset[str]]
) -> list[Domain]:
    """loopy finds a domain's parent by the order of the list. `loops` has those around each writer."""
    domains, parents = [*caller.domains, *added], list(caller.parents_per_domain())
    for domain in added:
        needed = set(domain_parameters(domain))
        needed = needed.union(*(around for written, around in loops.items() if needed.intersection(written)))
        homes = [at for at in range(len(parents)) if needed.intersection(domain_inames(domains[at]))]
        parents.append(max(homes, default=None))

    def below(parent: int | None) -> Iterator[Domain]:
        for at in (at for at, other in enumerate(parents) if other == parent):
            yield domains[at]
            yield from below(at)

    return list(below(None))
