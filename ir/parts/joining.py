"""Put the parts of a kernel together again, with a global barrier between each and the next."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import loopy as lp
from pytools import UniqueNameGenerator
from pytools.tag import UniqueTag

from loopwright.ir.parts.shapes import renamed
from loopwright.ir.parts.whole import Whole, in_place_of
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Instruction


class Part(NamedTuple):
    """A flat kernel, and the place in the whole that it stands for. Parts of one shape have the very same `model`."""

    model: lp.TranslationUnit
    names: Mapping[str, str]
    """For the loops and variables of the model, those of the whole."""
    ids: Mapping[str, str]
    shares_storage: bool = True
    """Whether its global temporaries may lie where others did that are no longer needed."""

    def unit(self, name: str) -> lp.TranslationUnit:
        return in_place_of(self.model, renamed(self.model.default_entrypoint, self.names, self.ids).copy(name=name))


def joined(whole: Whole, parts: Sequence[Part]) -> tuple[lp.TranslationUnit, list[Part]]:
    """The kernel that runs the parts in turn, and the parts with the names that they have there."""
    parts = _sharing_storage(whole, _with_own_names(whole.knl, parts))
    knl, kernels = whole.knl, [renamed(part.model.default_entrypoint, part.names, part.ids) for part in parts]
    new_id = UniqueNameGenerator({insn.id for each in kernels for insn in each.instructions})
    insns, last = list[Instruction](), frozenset[str]()
    args, temporaries = dict(knl.arg_dict), dict[str, Any]()
    for at, each in enumerate(kernels):
        insns += (insn.copy(depends_on=insn.depends_on | last, depends_on_is_final=True) for insn in each.instructions)
        if at + 1 < len(kernels):
            waits = {"depends_on": last.union(each.id_to_insn), "depends_on_is_final": True}
            insns.append(
                lp.BarrierInstruction(new_id("part"), **waits, synchronization_kind="global", mem_kind="global")
            )
            last = frozenset([insns[-1].id])
        temporaries |= each.temporary_variables
        for arg in each.args:
            home = args if arg.name in args else temporaries
            home[arg.name] = _marked(home.get(arg.name) or whole.shared(arg.name), arg)
    slabs = {iname: depths for each in kernels for iname, depths in each.iname_slab_increments.items()}
    assumed = Region.all_of(Region.of_domain(each.assumptions) for each in [knl, *kernels])
    knl = knl.copy(
        instructions=insns,
        domains=[domain for each in kernels for domain in each.domains],
        inames={name: iname for each in kernels for name, iname in each.inames.items()},
        args=list(args.values()),
        temporary_variables=temporaries,
        assumptions=assumed.to_assumptions(),
        loop_priority=frozenset().union(*(each.loop_priority for each in kernels)),
        iname_slab_increments=type(knl.iname_slab_increments)(slabs),
        preambles=tuple(dict.fromkeys(pair for each in kernels for pair in each.preambles)),
        tags=knl.tags.union(tag for each in kernels for tag in each.tags if not isinstance(tag, UniqueTag)),
    )
    functions = {
        name: function
        for unit in [*(part.model for part in parts), whole.unit]
        for name, function in unit.callables_table.items()
        if name not in unit.entrypoints
    }
    return in_place_of(whole.unit.copy(callables_table=type(whole.unit.callables_table)(functions)), knl), parts


def _marked(declared: Any, used: lp.KernelArgument) -> Any:
    """With what a part's steps have said of a variable: that it is updated atomically, and their tags."""
    dtype = used.dtype if isinstance(used.dtype, lp.types.AtomicType) else declared.dtype
    is_same = dtype is declared.dtype and used.tags <= declared.tags
    return declared if is_same else declared.copy(dtype=dtype, tags=declared.tags | used.tags)


def _with_own_names(knl: lp.LoopKernel, parts: Sequence[Part]) -> list[Part]:
    """No two parts have a loop, a temporary or a statement of one name. The first to have a name keeps it."""
    new_name, new_id = knl.get_var_name_generator(), knl.get_instruction_id_generator()
    taken_names, taken_ids = set[str](), set[str]()

    def apart(
        own: Sequence[str], known: Mapping[str, str], taken: set[str], new: UniqueNameGenerator
    ) -> dict[str, str]:
        found = {old: known[old] if old in known and known[old] not in taken else new(old) for old in own}
        taken.update(found.values())
        return found

    done = []
    for part in parts:
        model = part.model.default_entrypoint
        names = apart([*sorted(model.inames), *model.temporary_variables], part.names, taken_names, new_name)
        names |= {name: part.names.get(name, name) for name in model.arg_dict}
        done.append(part._replace(names=names, ids=apart([*model.id_to_insn], part.ids, taken_ids, new_id)))
    return done


def _sharing_storage(whole: Whole, parts: Sequence[Part]) -> list[Part]:
    """A global temporary takes the name of the last one of its type and shape that no part needs any more."""
    kinds: dict[str, Hashable] = {}
    ends, fixed = dict[str, int](), set(whole.knl.arg_dict)
    for at, part in enumerate(parts):
        model = part.model.default_entrypoint
        has_text = any(isinstance(insn, lp.CInstruction) for insn in model.instructions)
        fixed.update(part.names.values() if has_text or not part.shares_storage else ())
        for variable in [*model.args, *model.temporary_variables.values()]:
            if _is_plain_memory(variable):
                kinds[name := part.names[variable.name]] = variable.dtype.numpy_dtype, variable.shape, variable.dim_tags
                ends[name] = at
    homes: dict[str, str] = {}
    free, done = defaultdict[Hashable, list[str]](list), []
    for at, part in enumerate(parts):
        used = [name for name in part.names.values() if name in kinds and name not in fixed]
        for name in used:
            if name not in homes:
                homes[name] = free[kinds[name]].pop() if free[kinds[name]] else name
        for name in used:
            free[kinds[name]] += [homes[name]] * (ends[name] == at)
        done.append(part._replace(names={old: homes.get(name, name) for old, name in part.names.items()}))
    return done


def _is_plain_memory(variable: Any) -> bool:
    if getattr(variable, "address_space", None) != lp.AddressSpace.GLOBAL or variable.dtype is None or variable.offset:
        return False
    return not any(
        getattr(variable, field, None) is not None for field in ("initializer", "storage_shape", "alignment")
    )
