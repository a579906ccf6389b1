"""Spell out for loopy's own executor what our generator does unasked. Kernels that need none of it stay as they are."""

import contextlib
import io
import math
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy import check
from loopy.schedule import generate_loop_schedules
from pytools.tag import Tag

from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains
from loopwright.ir.grid import Axis, Grid
from loopwright.ir.loops import Kind, kind_of, loop_order
from loopwright.ir.polyhedra import Region
from loopwright.ir.prepare import flattened, has_automatic_axes, quiet_loopy, without_cache
from loopwright.ir.statements import Access, all_loops, global_barriers
from loopwright.ir.tags import Lanes
from loopwright.transforms.kernel import new_name, retagged, summed_loops
from loopwright.transforms.legality.races import has_races
from loopwright.transforms.legality.timeline import GLOBAL, Timeline, Touch
from loopwright.transforms.steps.caches import HINT_ADDRESS
from loopwright.transforms.written_out import written_out

_MOST_STATEMENTS = 40
_MOST_UNROLLED = 64
"""With more, loopy takes too long over a kernel to be asked."""


class Source(Tag):
    """On a kernel that has been `written_out`: what it was before, and what it was then. loopy's caches ignore both."""

    def __init__(self, before: lp.TranslationUnit, after: lp.LoopKernel) -> None:
        vars(self).update(before=before, after=after)

    before: lp.TranslationUnit
    after: lp.LoopKernel

    def update_persistent_hash(self, key_hash: Any, key_builder: Any) -> None:
        key_builder.rec(key_hash, type(self).__name__)


def for_loopy(unit: lp.TranslationUnit, added: lp.TranslationUnit) -> lp.TranslationUnit:
    """A kernel that loopy runs: `added`, which is `unit` `with_additions`, if it can be. `restored` takes it back."""
    if has_automatic_axes(unit.default_entrypoint):
        return added
    try:
        with quiet_loopy():
            if _is_taken(added):
                return added
            view = written_out(flattened(unit))
    except BuildError:  # Neither generator can write it, and each will say why.
        return added
    return view.with_kernel(view.default_entrypoint.tagged(Source(unit, view.default_entrypoint)))


def restored(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """The kernel that `for_loopy` was given, unless the loops or the statements have been changed since."""
    knl = unit.default_entrypoint
    source = next(iter(knl.tags_of_type(Source)), None)
    if source is None:
        return unit
    knl = knl.without_tags(source)
    if knl.copy(args=source.after.args, options=source.after.options) != source.after:
        return unit.with_kernel(knl)
    before = source.before.default_entrypoint
    changed = {arg.name: arg for arg in knl.args if arg != source.after.arg_dict.get(arg.name)}
    options = {key: value for key, value in vars(knl.options).items() if value != getattr(source.after.options, key)}
    args = [changed.get(arg.name, arg) for arg in before.args]
    return source.before.with_kernel(before.copy(args=args, options=before.options.copy(**options)))


def _is_taken(unit: lp.TranslationUnit) -> bool:
    """Whether loopy writes code for a kernel, and the right code."""
    flat = flattened(unit).default_entrypoint
    domains, kinds = Domains(flat), {iname: kind_of(flat, iname) for iname in flat.all_inames()}
    if _is_misread(flat, domains):
        return False
    unrolled = {iname for iname, kind in kinds.items() if kind in (Kind.UNROLLED, Kind.TILE, Kind.LANES)}
    copies = sum(math.prod(domains.length(i) or 1 for i in all_loops(insn) & unrolled) for insn in flat.instructions)
    untyped = (arg.name for arg in flat.args if arg.dtype is None and getattr(arg, "is_input", True))
    guesses = {name: flat.index_dtype if name in flat.all_params() else np.float32 for name in untyped}
    try:
        with without_cache(), contextlib.redirect_stdout(io.StringIO()):
            unit = lp.preprocess_kernel(unit.with_kernel(lp.add_dtypes(unit.default_entrypoint, guesses)))
            knl = unit.default_entrypoint
            if len(knl.instructions) > _MOST_STATEMENTS and any(kind.is_jammed for kind in kinds.values()):
                return False
            check.pre_schedule_checks(unit)
            schedules = generate_loop_schedules(knl, unit.callables_table, {"interactive": False})
            unit = unit.with_kernel(next(iter(schedules)))
            (lp.generate_code_v2 if copies <= _MOST_UNROLLED else check.pre_codegen_checks)(unit)
    except Exception:  # All of this is loopy's code, which fails with errors of every type.
        return False
    return True


def _is_misread(knl: lp.LoopKernel, domains: Domains) -> bool:
    """Whether loopy would write code that is wrong, or that does not compile."""
    # It runs a block twice if that lies in two slabs.
    has_slabs = any(sum(counts) > 1 for counts in knl.iname_slab_increments.values())
    # It declares the names of inline C where they may clash, and not at all for a bare loop counter.
    hints = [at for insn in knl.instructions for name, at in getattr(insn, "iname_exprs", ()) if name == HINT_ADDRESS]
    # It takes the loop of a reduction across items to start at zero.
    items = [i for i in summed_loops(knl) if kind_of(knl, i) is Kind.ITEM]
    is_shifted = any((domains.interval(i) or [0])[0] or len(domains.coupled([i])) > 2 for i in items)
    # It keeps one bound for all the iterations of a tile.
    writers = [insn for insn in knl.instructions if domains.parameters.intersection(insn.assignee_var_names())]
    if any(kind_of(knl, iname).is_jammed for insn in writers for iname in insn.within_inames):
        return True
    # It leaves the counter of an unrolled loop on the host undefined.
    barriers = global_barriers(knl)
    if any(kind_of(knl, iname) is Kind.UNROLLED for insn in barriers for iname in insn.within_inames):
        return True
    return has_slabs or len(hints) > 1 or any(isinstance(at, p.Variable) for at in hints) or is_shifted


def with_additions(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """With what loopy most often lacks. The loops and the statements keep their names."""
    knl = unit.default_entrypoint
    if all(kind_of(knl, iname).is_ordered for iname in knl.all_inames()) or has_automatic_axes(knl):
        return unit
    try:
        with quiet_loopy():
            knl = flat = flattened(unit).default_entrypoint
            line = Timeline(knl, Domains(knl), loop_order(knl))
            for change in (_with_shared_totals, _with_idle_axes, _with_proven_barriers):
                knl = change(knl, line)
    except BuildError:  # Neither generator can write it, and each will say why.
        return unit
    return unit if knl is flat else unit.with_kernel(knl)


def _with_shared_totals(knl: lp.LoopKernel, line: Timeline) -> lp.LoopKernel:
    """loopy copies every temporary that is written in an `ilp` loop, even a total that outlives it. Unroll those."""
    for iname in line.of_kind(line.kinds, Kind.JAMMED, Kind.TILE, Kind.LANES):
        insns = [insn for insn in knl.instructions if iname in insn.within_inames]
        names = {name for insn in insns for name in insn.assignee_var_names()} & knl.temporary_variables.keys()
        if all(iname in line.around(name) for name in names) or any(insn.reduction_inames() for insn in insns):
            continue
        if len({insn.within_inames for insn in insns}) == 1:
            outside = [other for other in line.places[insns[0].id].path if line.kinds[other].is_ordered]
            knl = retagged(knl, iname, "unr", Lanes() if line.kinds[iname] is Kind.LANES else None)
            knl = knl.copy(loop_priority=knl.loop_priority | {(other, iname) for other in outside})
    return knl


def _with_idle_axes(knl: lp.LoopKernel, line: Timeline) -> lp.LoopKernel:
    """loopy wants each statement on every axis of its launch. Add a loop over the first item, or over all of them."""
    added: dict[tuple[int, Axis, bool], str] = {}
    insns = []
    for insn in knl.instructions:
        if insn.id in line.places and not isinstance(insn, lp.BarrierInstruction):
            whole, launch = Touch(insn, Access("", (), True, insn.within_inames)), line.places[insn.id].launch
            # It also wants no g.1 without a g.0.
            for axis in dict.fromkeys((kind, n) for kind, last in line.axes(whole) for n in range(last + 1)):
                key = launch, axis, axis in line.repeats(whole)
                if axis not in line.axes_of(all_loops(insn)):
                    if key not in added:
                        added[key] = new_name(knl, None, f"{'any' if key[2] else 'first'}_{axis[0].name.lower()}")
                        knl = _with_loop(knl, line, added[key], *key)
                    insn = insn.copy(within_inames=insn.within_inames | {added[key]})
        insns.append(insn)
    if not added:
        return knl
    placed = {name: variable.copy(address_space=line.space(name)) for name, variable in knl.temporary_variables.items()}
    return knl.copy(instructions=insns, temporary_variables=placed)


def _with_loop(
    knl: lp.LoopKernel, line: Timeline, iname: str, launch: int, axis: Axis, is_whole: bool
) -> lp.LoopKernel:
    insns = [line.knl.id_to_insn[id_] for id_, place in line.places.items() if place.launch == launch]
    grid = Grid(line.knl, line.domains, [insn.copy(within_inames=all_loops(insn)) for insn in insns])
    count = (grid.groups if axis[0] is Kind.GROUP else grid.items)[axis[1]] if is_whole else 1
    counts = [c for c in count.children if c != 1] if isinstance(count, p.Max) else [count]
    ends = [Region.where(p.Comparison(p.Variable(iname), "<", end)) for end in counts or [1]]
    first = Region.exactly(p.Comparison(p.Variable(iname), ">=", 0))
    longest = next((end for end in ends if end and all(other and other <= end for other in ends)), None)
    if longest is None:
        raise BuildError("the launch has no one length")
    knl = knl.copy(domains=[*knl.domains, (first & longest).to_domain([iname])])
    return retagged(knl, iname, f"{axis[0].value}.{axis[1]}")


def _with_proven_barriers(knl: lp.LoopKernel, line: Timeline) -> lp.LoopKernel:
    """loopy's test for a missing global barrier is coarser than ours, and refuses some kernels that have no race."""
    shared = [
        name
        for name, touches in line.touches.items()
        if len({touch.insn.id for touch in touches}) > 1 and line.space(name) == GLOBAL
    ]
    if not shared or not line.of_kind(line.kinds, Kind.GROUP, Kind.ITEM) or knl.options.insert_gbarriers:
        return knl
    if any(has_races(line, name, with_own_barriers=True) for name in shared):
        return knl
    return knl.copy(options=knl.options.copy(disable_global_barriers=True))
