"""A Schedule: a loopy kernel and the steps that made it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import loopy as lp
import numpy as np
from numpy.typing import DTypeLike

from loopwright.backends.call import Compiled
from loopwright.backends.device import Device
from loopwright.backends.devices import resolve
from loopwright.backends.program import Array, Program, Scalar
from loopwright.codegen.generate import generate
from loopwright.common.errors import InputError, StepError, unknown
from loopwright.common.files import write_text
from loopwright.common.memo import by_identity
from loopwright.common.views import Displayed
from loopwright.ir.bounds import safe_sizes
from loopwright.ir.domains import Domains
from loopwright.ir.empty_sums import guessed_rows
from loopwright.ir.intake.callees import has_callees
from loopwright.ir.interface import formula, size_names
from loopwright.ir.linear import is_integer
from loopwright.ir.loops import loop_order
from loopwright.ir.parts.joining import Part
from loopwright.ir.polyhedra import Condition
from loopwright.ir.prepare import Kernel, as_unit, flattened, is_plain, quiet_loopy
from loopwright.ir.variables import declared_dtype, variables_of
from loopwright.transforms import saving
from loopwright.transforms.expressions import batching, folding, sharing, simplifying
from loopwright.transforms.idle import IS_SILENT, silently
from loopwright.transforms.kernel import loop_of, pinned
from loopwright.transforms.legality.lifetimes import with_lane_marks
from loopwright.transforms.portable import for_loopy, restored, with_additions
from loopwright.transforms.step import Step, as_method
from loopwright.transforms.steps import (
    arrays,
    batches,
    buffers,
    caches,
    domains,
    expansion,
    factors,
    foreign,
    fusion,
    inlining,
    iterations,
    launches,
    loops,
    mapping,
    nests,
    parts,
    prefetching,
    rescheduling,
    specializing,
    storage,
    tables,
    tensor_cores,
    updates,
)
from loopwright.transforms.two_stage import in_two_stages, loops_across_groups


class Schedule(Displayed):
    """An immutable pair of a loopy kernel and the steps that made it. Each step returns a new Schedule.

    `sizes` are the values that recipes should plan for. The kernel stays symbolic in them, and right at all others.
    `device` describes the device to plan for. By default it is a generic CPU, and no device is opened.
    """

    def __init__(self, knl: Kernel, sizes: Mapping[str, int] | None = None, device: object = None) -> None:
        self._unit = self._origin = restored(as_unit(knl))
        self._steps: tuple[Step, ...] = ()
        self._is_pinned = False
        self._device = device if device is None or isinstance(device, Device) else resolve(device)
        self._sizes = _checked_sizes(self._knl, sizes) if sizes else {}
        for doubt in guessed_rows(self._knl):
            warnings.warn(doubt, stacklevel=2)

    split = as_method(loops.split)
    tag = as_method(loops.tag)
    reorder = as_method(loops.reorder)
    tile = as_method(nests.tile)
    unroll = as_method(nests.unroll)
    fuse = as_method(nests.fuse)
    fission = as_method(nests.fission)
    fuse_nests = as_method(fusion.fuse_nests)
    reuse_storage = as_method(storage.reuse_storage)
    specialize = as_method(specializing.specialize)
    shift = as_method(iterations.shift)
    skew = as_method(iterations.skew)
    reverse = as_method(iterations.reverse)
    split_at = as_method(iterations.split_at)
    distribute = as_method(iterations.distribute)
    interchange = as_method(iterations.interchange)
    tile_nest = as_method(rescheduling.tile_nest)
    reschedule = as_method(rescheduling.reschedule)
    expand = as_method(expansion.expand)
    vectorize = as_method(loops.vectorize)
    register_tile = as_method(loops.register_tile)
    partial_sums = as_method(loops.partial_sums)
    prefetch = as_method(prefetching.prefetch)
    prefetch_halo = as_method(prefetching.prefetch_halo)
    pack = as_method(tables.pack)
    buffer = as_method(buffers.buffer)
    layout = as_method(arrays.layout)
    constant = as_method(arrays.constant)
    simplify = as_method(simplifying.simplify)
    hoist = as_method(factors.hoist)
    share = as_method(sharing.share)
    batch = as_method(batching.batch)
    fold_tables = as_method(folding.fold_tables)
    inline = as_method(inlining.inline)
    precompute = as_method(tables.precompute)
    reduce_across_groups = as_method(mapping.reduce_across_groups)
    grid_stride = as_method(mapping.grid_stride)
    chunks = as_method(mapping.chunks)
    from_zero = as_method(domains.from_zero)
    as_reduction = as_method(updates.as_reduction)
    private_copies = as_method(updates.private_copies)
    in_parts = as_method(parts.in_parts)
    atomic = as_method(batches.atomic)
    keep_private = as_method(batches.keep_private)
    partial_totals = as_method(batches.partial_totals)
    new_launch = as_method(launches.new_launch)
    accumulate = as_method(updates.accumulate)
    look_ahead = as_method(caches.look_ahead)
    bypass_cache = as_method(caches.bypass_cache)
    assume = as_method(domains.assume)
    assume_independent = as_method(domains.assume_independent)
    fix = as_method(domains.fix)
    decouple = as_method(domains.decouple)
    pipeline = as_method(prefetching.pipeline)
    mma = as_method(tensor_cores.mma)
    resident_groups = as_method(launches.resident_groups)
    apply = as_method(foreign.apply)

    @property
    def kernel(self) -> lp.TranslationUnit:
        """An ordinary `TranslationUnit`, which loopy's own executor runs, though with no vectors and no pipelines.

        Where loopy would refuse the kernel as it stands, its loops are written out under new names, and `Schedule`
        takes that form back to this one. Recipes and steps, which go on with the names, never get that form.
        """
        return self._finished if not self._steps else self._portable if IS_SILENT.get() else self._runnable

    @property
    def steps(self) -> tuple[Step, ...]:
        return self._steps

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self._sizes)

    @property
    def device(self) -> Device:
        return self._device or Device()

    def extent(self, iname: str) -> int:
        """How many values a loop takes, at the sizes that this schedule plans for."""
        region = (self._domains.region([loop_of(self._flat, iname)]) & self._domains.assumptions).at(self._sizes)
        if region.is_empty:
            return 0
        ends = region.interval(iname)
        if ends is None:
            needs = ", ".join(sorted(region.names - {iname}))
            raise StepError(f"the length of loop {iname} depends on {needs}. Give a value for each size in `sizes`.")
        return ends[1] - ends[0] + 1

    def dtype(self, name: str) -> np.dtype:
        """The type of an argument."""
        if name not in self._knl.arg_dict:
            raise StepError(unknown("argument", name, self._knl.arg_dict))
        declared = declared_dtype(self._knl.arg_dict[name])
        return declared or next(arg.numpy_dtype for arg in self.program().arguments if arg.name == name)

    def with_dtypes(self, dtypes: Mapping[str, DTypeLike]) -> Schedule:
        """With types for arguments that have none. This is no step, and is not recorded.

        What a step may do depends on the types, so the steps are made again.
        """
        if not dtypes:
            return self
        with quiet_loopy(InputError):
            typed = self._with(lp.add_dtypes(self._knl, dict(dtypes)))
        if not self._steps:
            return typed
        start = _with_types_of(typed._knl, self._origin)
        with silently():
            for_steps = self._with(start)._noting(_steps=(), _legal=None)
            again = functools.reduce(lambda s, step: step.on(s), self._steps, for_steps)
        return again._with(_with_types_of(typed._knl, again._unit))

    def program(self, target: str | None = None) -> Program:
        """The generated source and its launches. Needs no device."""
        target = target or self.device.target
        programs = self.__dict__.setdefault("_programs", {})
        if target not in programs:
            # A store finds a kernel by its untransformed source, which must not depend on the device.
            is_for_gpu = self.device.kind == "gpu" and bool(self._steps)
            program = generate(with_lane_marks(self._finished), target, is_for_gpu, self._parts)
            arguments = tuple(_as_declared(argument, self._origin) for argument in program.arguments)
            assumptions = tuple(dict.fromkeys([*program.assumptions, *self._bounds_needed(program)]))
            programs[target] = dataclasses.replace(program, arguments=arguments, assumptions=assumptions)
        return programs[target]

    def _bounds_needed(self, program: Program) -> list[str]:
        """Conditions on the sizes. Steps keep subscripts inside their arrays, so the plain kernel can give them."""
        needs = _bounds_of(self._origin)
        if not all(condition.names <= {*program.size_names} for condition in needs):  # Some sizes have been fixed.
            needs = _bounds_of(self._unit)
        return [formula(condition.expr) for condition in needs]

    def code(self, target: str = "opencl") -> str:
        """Source text for `"opencl"`, `"cuda"` or `"c"`. Needs no device."""
        return self.program(target).source

    def compile(self, device: object = None) -> Compiled:
        """A function that takes the kernel's arguments by name, and returns a dict of its outputs."""
        device = self._device if device is None else device
        program = self.program(resolve(device).target)
        if isinstance(where := self._knl.options.write_code, str) and where:
            write_text(where, program.source)
        elif where:
            print(program.source)
        return Compiled(program, device, self._sizes)

    def to_json(self) -> str:
        return saving.to_json(self._steps)

    @classmethod
    def from_json(cls, knl: Kernel | Schedule, text: str | bytes) -> Schedule:
        """Repeat saved steps on `knl`. Only registered steps and loopy's own transformations can run."""
        return saving.replay(knl if isinstance(knl, Schedule) else cls(knl), text)

    def to_python(self) -> str:
        """A module that defines the recipe `tuned`, which repeats the steps."""
        return saving.to_python(self._steps)

    def __repr__(self) -> str:
        return f"Schedule({self._knl.name})" + "".join(f".{step}" for step in self._steps)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in _DERIVED}

    # What follows is for the steps.

    _legal: Any = None
    """What the legality check compares the next step's result with."""

    _parts: tuple[Part, ...] = ()
    """What `in_parts` has joined to make this very kernel."""

    _with_callees: lp.TranslationUnit | None = None
    """The kernel as it was before `_started` inlined its calls, for a first `apply`, which may name a callee."""

    @property
    def _knl(self) -> lp.LoopKernel:
        return self._unit.default_entrypoint

    @cached_property
    def _flat_unit(self) -> lp.TranslationUnit:
        with quiet_loopy():
            return flattened(self._unit)

    @cached_property
    def _flat(self) -> lp.LoopKernel:
        """The kernel as it is analysed: with calls inlined and substitution rules expanded."""
        return self._flat_unit.default_entrypoint

    @cached_property
    def _finished(self) -> lp.TranslationUnit:
        """With the second launch of each reduction across groups, which the steps do not see."""
        if not loops_across_groups(self._knl):
            return self._unit
        with quiet_loopy():
            return in_two_stages(self._unit.with_kernel(self._flat))

    @cached_property
    def _portable(self) -> lp.TranslationUnit:
        return with_additions(self._finished)

    @cached_property
    def _runnable(self) -> lp.TranslationUnit:
        return for_loopy(self._finished, self._portable)

    @cached_property
    def _domains(self) -> Domains:
        return Domains(self._flat)

    @cached_property
    def _order(self) -> list[str]:
        return loop_order(self._flat)

    def _with(self, knl: Kernel) -> Schedule:
        """The same steps, with another `LoopKernel` or `TranslationUnit`."""
        changed = copy.copy(self)
        changed._unit = self._unit.with_kernel(knl) if isinstance(knl, lp.LoopKernel) else knl
        changed._is_pinned, changed._parts = False, ()
        return changed

    def _started(self) -> Schedule:
        """Ready for a step: the loop order is explicit, and sums that may be empty have their own domains."""
        if self._is_pinned:
            return self
        is_kept = is_plain(self._unit) and self._flat.domains == self._knl.domains
        knl = pinned(self._knl if is_kept else self._flat, self._order, self._flat)
        started = self._with(knl if is_kept else self._flat_unit.with_kernel(knl))
        started._with_callees = self._unit if has_callees(self._unit) else None
        started._is_pinned = True
        started.__dict__.update(_order=self._order, _flat=self._flat.copy(loop_priority=started._knl.loop_priority))
        if "_domains" in self.__dict__:
            started._domains = self._domains
        return started

    def _noting(self, **attributes: object) -> Schedule:
        """The same kernel and all that has been worked out about it, with other `attributes`."""
        changed = copy.copy(self)
        changed.__dict__.update(self.__dict__, **attributes)
        return changed


_DERIVED = ("_flat_unit", "_flat", "_finished", "_portable", "_runnable", "_domains", "_order", "_programs")


@by_identity
def _bounds_of(unit: lp.TranslationUnit) -> list[Condition]:
    with quiet_loopy():
        knl = flattened(unit).default_entrypoint
        # With any other setting loopy only warns, or does not look.
        return safe_sizes(knl, size_names(knl)) if knl.options.enforce_array_accesses_within_bounds is True else []


def _with_types_of(model: lp.LoopKernel, unit: lp.TranslationUnit) -> lp.TranslationUnit:
    known = {variable.name: declared_dtype(variable) for variable in variables_of(model)}
    open_ = (variable.name for variable in variables_of(unit.default_entrypoint) if declared_dtype(variable) is None)
    with quiet_loopy(InputError):
        dtypes = {name: known[name] for name in open_ if known.get(name) is not None}
        return unit.with_kernel(lp.add_dtypes(unit.default_entrypoint, dtypes))


def _checked_sizes(knl: lp.LoopKernel, sizes: Mapping[str, int]) -> dict[str, int]:
    known = size_names(knl)
    for name, value in sizes.items():
        if name not in known:
            raise InputError(unknown("size", name, known))
        if not is_integer(value):
            raise InputError(f"the size {name} must be an integer, not {value!r}")
    return {name: int(value) for name, value in sizes.items()}


def _as_declared(argument: Array | Scalar, origin: lp.TranslationUnit) -> Array | Scalar:
    """Keep the user's shape for an array whose axes a loopy transformation has only regrouped."""
    variable = origin.default_entrypoint.arg_dict.get(argument.name)
    shape = getattr(variable, "shape", None)
    if not (
        variable and isinstance(shape, tuple) and isinstance(argument, Array) and argument.shape and argument.strides
    ):
        return argument
    if argument.part_of or len(shape) == len(argument.shape):
        return argument
    if not all([*map(is_integer, shape), *map(str.isdigit, argument.shape)]):
        return argument

    def dense(lengths: tuple[int, ...]) -> tuple[str, ...]:
        return tuple(str(math.prod(lengths[at + 1 :])) for at in range(len(lengths)))

    lengths = tuple(map(int, argument.shape))
    declared = tuple(str(tag.stride) for tag in variable.dim_tags)
    if math.prod(lengths) != math.prod(shape) or argument.strides != dense(lengths) or declared != dense(shape):
        return argument
    return dataclasses.replace(argument, shape=tuple(map(str, shape)), strides=declared)
