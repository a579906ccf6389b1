"""Bring a kernel to the form that code is generated from: typed, with no substitution rules and no reductions."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy import check
from loopy.diagnostic import CannotBranchDomainTree
from loopy.kernel import KernelState
from loopy.kernel.data import AutoLocalInameTagBase, IlpBaseTag, VectorizeTag
from loopy.kernel.tools import assign_automatic_axes
from loopy.library.function import get_loopy_callables
from loopy.target.opencl import opencl_symbol_mangler

from loopwright.common.dtypes import number_kind
from loopwright.common.errors import BuildError, Error, InputError
from loopwright.ir.arithmetic import with_explicit_arithmetic
from loopwright.ir.empty_sums import keep_empty_sums, with_written_rows
from loopwright.ir.functions import with_maths
from loopwright.ir.graph import reached
from loopwright.ir.intake.bfloat16 import in_disguise
from loopwright.ir.intake.callees import has_callees, inlined
from loopwright.ir.intake.open_groups import open_item_loops, with_groups_for_items
from loopwright.ir.intake.ordering import (
    as_linearised,
    has_loose_ends,
    has_ranks,
    in_loopys_order,
    with_loopys_barriers,
)
from loopwright.ir.intake.separate_axes import separated
from loopwright.ir.intake.shared_storage import has_shared_storage, with_one_array_for_each_base
from loopwright.ir.interface import size_names, without_offsets
from loopwright.ir.linear import names_in
from loopwright.ir.loopy_targets import default_target, with_complex_functions
from loopwright.ir.reductions import accumulators, preprocessed
from loopwright.ir.refusals import raised_by_loopy, reason_of
from loopwright.ir.statements import accesses, subexpressions, with_explicit_dependencies
from loopwright.ir.tags import Settled
from loopwright.ir.variables import dtype_of, variables_of

Kernel = lp.TranslationUnit | lp.LoopKernel
"""A kernel in either of the forms that loopy's functions take."""


@contextlib.contextmanager
def without_cache() -> Iterator[None]:
    """Run loopy with no warnings and no disk cache, whose lock can block for ever."""
    with lp.CacheMode(False), warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def quiet_loopy(error_type: type[Error] = BuildError) -> Iterator[None]:
    """Run loopy with no disk cache and no warnings, and raise what it refuses as one of our errors. Bugs pass."""
    with without_cache():
        try:
            yield
        except Exception as error:
            if isinstance(error, Error) or not raised_by_loopy(error):
                raise
            kind = "" if isinstance(error, lp.LoopyError) or not str(error).strip() else f"{type(error).__name__}: "
            raise error_type(f"{kind}{reason_of(error)}") from error


def as_unit(knl: object) -> lp.TranslationUnit:
    """A `TranslationUnit` with one entry point, from one of those or from a `LoopKernel`."""
    if isinstance(knl, lp.LoopKernel):
        knl = lp.make_program(knl).with_entrypoints(knl.name)
    if not isinstance(knl, lp.TranslationUnit):
        raise InputError(f"expected a loopy kernel, as `loopy.make_kernel` returns, not {type(knl).__name__}")
    kernels = sorted(f.name for f in knl.callables_table.values() if isinstance(f, lp.CallableKernel))
    names = sorted(knl.entrypoints) or kernels
    if len(names) != 1:
        raise InputError(f"the kernel has the entry points {', '.join(names)}: pick one with `with_entrypoints`")
    unit = with_complex_functions(knl if knl.entrypoints else knl.with_entrypoints(names[0]))
    if (written := with_written_rows(unit.default_entrypoint)) is not unit.default_entrypoint:
        unit = unit.with_kernel(written)
    if names[0] in _built_in_names():  # loopy would take a kernel called `dot` for the function.
        renamed = unit.default_entrypoint.copy(name=f"{names[0]}_kernel")
        others = {name: function for name, function in unit.callables_table.items() if name != names[0]}
        table = type(unit.callables_table)({**others, renamed.name: lp.CallableKernel(renamed)})
        return unit.copy(callables_table=table, entrypoints=frozenset([renamed.name]))
    return unit


@functools.cache
def _built_in_names() -> frozenset[Hashable]:
    return frozenset(default_target().get_device_ast_builder().known_callables) | frozenset(get_loopy_callables())


def is_plain(unit: lp.TranslationUnit) -> bool:
    """Whether `flattened` leaves its statements, their variables and their order as they are."""
    knl = unit.default_entrypoint
    if Settled() not in knl.tags and open_item_loops(knl):
        return False
    return not (has_callees(unit) or knl.state >= KernelState.PREPROCESSED or has_shared_storage(knl) or has_ranks(knl))


def flattened(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """One kernel with every call inlined and every rule expanded, whose dependencies alone order its statements."""
    for function in list(unit.callables_table.values()):
        if isinstance(function, lp.CallableKernel) and function.subkernel.state >= KernelState.PREPROCESSED:
            unit = unit.with_kernel(_reopened(function.subkernel))
    unit = inlined(unit) if has_callees(unit) else unit
    knl = with_explicit_dependencies(_with_arrays_for_images(unit.default_entrypoint))
    knl = with_one_array_for_each_base(knl) if has_shared_storage(knl) else knl
    knl = with_groups_for_items(knl) if Settled() not in knl.tags and open_item_loops(knl) else knl
    if has_ranks(knl) or (Settled() not in knl.tags and has_loose_ends(knl)):
        knl = in_loopys_order(knl)
    knl = knl if Settled() in knl.tags else keep_empty_sums(knl).tagged(Settled())
    return unit if knl is unit.default_entrypoint else unit.with_kernel(knl)


def _reopened(knl: lp.LoopKernel) -> lp.LoopKernel:
    """A kernel that loopy has preprocessed or linearised, fit to be transformed and preprocessed again."""
    knl = (
        as_linearised(with_one_array_for_each_base(knl) if has_shared_storage(knl) else knl)
        if knl.linearization
        else knl
    )
    return knl.copy(state=KernelState.INITIAL)


def typed(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """With every type inferred. Raises `InputError` naming the arguments whose types are needed."""
    knl = unit.default_entrypoint
    sizes = size_names(knl)
    knl = knl.copy(args=[a.copy(dtype=knl.index_dtype) if a.name in sizes and a.dtype is None else a for a in knl.args])
    odd = [variable.name for variable in variables_of(knl) if opencl_symbol_mangler(knl, variable.name)]
    if odd and _own_type not in knl.symbol_manglers:
        return _typed_despite(unit.with_kernel(knl.copy(symbol_manglers=(_own_type, *knl.symbol_manglers))), odd)
    unit, written = unit.with_kernel(knl), knl.get_written_variables()
    missing = [arg.name for arg in knl.args if arg.dtype is None and (arg.name not in written or arg.is_input)]
    if needed := [name for name in missing if name not in written]:
        raise _no_dtype(needed)
    try:
        return in_disguise(functools.partial(lp.infer_unknown_types, expect_completion=True), with_maths(unit))
    except lp.LoopyError as error:
        raise (_no_dtype(missing) if missing else error) from None


def _typed_despite(unit: lp.TranslationUnit, names: Collection[str]) -> lp.TranslationUnit:
    """`_own_type` needs the types of the temporaries `names`, and each may follow from the one before."""
    knl, result = unit.default_entrypoint, typed(unit)
    unknown = [name for name, temporary in knl.temporary_variables.items() if name in names and not temporary.dtype]
    order = sorted(unknown, key=lambda name: max(len(knl.recursive_insn_dep_map()[i]) for i in knl.writer_map()[name]))
    for name in order:
        settled = {**knl.temporary_variables, name: result.default_entrypoint.temporary_variables[name]}
        result = typed(unit.with_kernel(knl := knl.copy(temporary_variables=settled)))
    return result


def _own_type(knl: lp.LoopKernel, name: str) -> tuple[lp.LoopyType, str] | None:
    """loopy takes a variable such as `M_inv` or `INT_a` for a constant of C's. That stands if it loses nothing."""
    variable, taken = knl.arg_dict.get(name) or knl.temporary_variables.get(name), opencl_symbol_mangler(knl, name)
    if not (taken and variable and variable.dtype):
        return None
    own, assumed = dtype_of(variable), taken[0].numpy_dtype
    return None if own.kind == assumed.kind and np.can_cast(own, assumed) else (variable.dtype, name)


def _no_dtype(names: list[str]) -> InputError:
    example = ", ".join(f"{name!r}: np.float32" for name in names)
    return InputError(f"no dtype for {', '.join(names)}. Pass inputs, or use `loopy.add_dtypes(knl, {{{example}}})`.")


def _with_arrays_for_images(knl: lp.LoopKernel) -> lp.LoopKernel:
    """The call copies an image into an array."""
    arrays = {
        a.name: lp.GlobalArg(a.name, a.dtype, shape=a.shape, order="C", is_input=True, is_output=False)
        for a in knl.args
        if isinstance(a, lp.ImageArg)
    }
    return knl.copy(args=[arrays.get(arg.name, arg) for arg in knl.args]) if arrays else knl


def has_automatic_axes(knl: lp.LoopKernel) -> bool:
    return any(iname.tags_of_type(AutoLocalInameTagBase) for iname in knl.inames.values())


def with_wide_indices(knl: lp.LoopKernel) -> lp.LoopKernel:
    """Give 64 bits to int32 temporaries that hold a flat index: a multiple of a loop counter or size, or worse.

    One that is read from an array keeps its type, unless it serves as an address.
    """
    narrow = {name for name, t in knl.temporary_variables.items() if dtype_of(t) == np.int32 and t.shape == ()}
    writers = [insn for insn in knl.instructions if isinstance(insn, lp.Assignment) and insn.assignee_name in narrow]
    if not writers:
        return knl
    indices, wide = knl.all_inames() | size_names(knl), set[str]()
    addresses = {name for insn in knl.instructions for use in accesses(insn) for name in names_in(use.index)}
    addresses |= knl.all_params()
    readers, operands = defaultdict(list), defaultdict[str, set[str]](set)
    for insn in writers:
        operands[insn.assignee_name] |= names_in(insn.expression)
        for name in names_in(insn.expression):
            readers[name].append(insn)
    addresses |= reached(operands, addresses)
    for insn in writers:  # It grows by those that read a newly wide one.
        is_address = insn.assignee_name in addresses
        parts = list(subexpressions(insn.expression))
        is_data = not is_address and any(isinstance(part, p.Subscript) for part in parts)
        products = (part for part in parts if isinstance(part, p.Product))
        multiplied = names_in(tuple(part for part in products if part.children[0] != -1 or len(part.children) > 2))
        if not (insn.reduction_inames() or is_data) and (multiplied & indices or names_in(insn.expression) & wide):
            wide.add(insn.assignee_name)
            writers += readers.pop(insn.assignee_name, ())
    widened = {name: knl.temporary_variables[name].copy(dtype=np.int64) for name in sorted(wide)}
    return knl.copy(temporary_variables={**knl.temporary_variables, **widened}) if wide else knl


def with_working_types(unit: lp.TranslationUnit, names: Collection[str]) -> lp.TranslationUnit:
    """Give at least 32 bits to the temporaries `names`, which hold parts of expressions: those are computed in 32."""
    inferred, knl = typed(unit).default_entrypoint, unit.default_entrypoint
    widened = _widened(inferred, names)
    if not widened:
        return unit
    # The outputs keep the types that they had.
    args = [arg.copy(dtype=inferred.arg_dict[arg.name].dtype) for arg in knl.args]
    return unit.with_kernel(knl.copy(args=args, temporary_variables={**knl.temporary_variables, **widened}))


def _widened(knl: lp.LoopKernel, names: Collection[str]) -> dict[str, lp.TemporaryVariable]:
    named = (t for name, t in knl.temporary_variables.items() if name in names)
    narrow = (t for t in named if dtype_of(t).itemsize < 4 and not dtype_of(t).names)
    return {t.name: t.copy(dtype=np.float32 if number_kind(dtype_of(t)) == "f" else np.int32) for t in narrow}


def prepare(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    unit = plain = typed(flattened(unit))
    knl = with_wide_indices(unit.default_entrypoint)
    knl = assign_automatic_axes(knl, unit.callables_table) if has_automatic_axes(knl) else knl
    # We make the copies for jammed loops ourselves: hide those loops from loopy.
    jammed = {name: knl.inames[name] for name in knl.inames if knl.iname_tags_of_type(name, (IlpBaseTag, VectorizeTag))}
    bare = {name: iname.copy(tags=frozenset()) for name, iname in jammed.items()}
    unit = preprocessed(unit.with_kernel(without_offsets(knl).copy(inames={**knl.inames, **bare})))
    for rule in (
        check.check_for_inactive_iname_access,
        check.check_write_destinations,
        check.check_variable_access_ordered,
    ):
        try:
            rule(unit)
        except CannotBranchDomainTree:
            # loopy has no use for a statement in two children of one domain. A child before its parent counts as none.
            rule(unit.with_kernel(unit.default_entrypoint.copy(domains=unit.default_entrypoint.domains[::-1])))
    knl = with_loopys_barriers(unit) if knl.options.insert_gbarriers else unit.default_entrypoint
    # loopy would add up bytes in a byte, and comparisons in a bool.
    temporaries = {**knl.temporary_variables, **_widened(knl, accumulators(unit, plain))}
    inames = {name: jammed.get(name, iname) for name, iname in knl.inames.items()}
    return separated(
        with_explicit_arithmetic(unit.with_kernel(knl.copy(inames=inames, temporary_variables=temporaries)))
    )
