"""Bring a kernel to the form that code is generated from: typed, with no substitution rules and no reductions."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import loopy as lp
from loopy import check
from loopy.kernel.creation import apply_single_writer_dependency_heuristic
from loopy.kernel.data import IlpBaseTag, VectorizeTag
from loopy.kernel.tools import assign_automatic_axes

from loopwright.backends.codegen.interface import size_names
from loopwright.backends.domains import keep_empty_sums
from loopwright.backends.errors import BuildError, Error, InputError


@contextlib.contextmanager
def without_cache() -> Iterator[None]:
    """Run loopy with no warnings and no disk cache, whose lock can block for ever."""
    with lp.CacheMode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def quiet_loopy(error_type: type[Error] = BuildError) -> Iterator[None]:
    """Run loopy with no disk cache and no warnings, and raise what goes wrong in it as one of our errors."""
    with without_cache():
        try:
            yield
        except Error:
            raise
        except Exception as error:
            kind = "" if isinstance(error, lp.LoopyError) else f"{type(error).__name__}: "
            raise error_type(f"{kind}{error}") from error


def as_unit(knl: Any) -> Any:
    """A `TranslationUnit` with one entry point, from one of those or from a `LoopKernel`."""
    if isinstance(knl, lp.LoopKernel):
        return lp.make_program(knl).with_entrypoints(knl.name)
    if not isinstance(knl, lp.TranslationUnit):
        raise InputError(f"expected a loopy kernel, as `loopy.make_kernel` returns, not {type(knl).__name__}")
    kernels = sorted(name for name, function in knl.callables_table.items() if isinstance(function, lp.CallableKernel))
    names = sorted(knl.entrypoints) or kernels
    if len(names) != 1:
        raise InputError(f"the kernel has the entry points {', '.join(names)}: pick one with `with_entrypoints`")
    return knl if knl.entrypoints else knl.with_entrypoints(names[0])


def flattened(unit: Any) -> Any:
    """One kernel with every call inlined, every rule expanded and every dependency explicit."""
    entry = unit.default_entrypoint.name
    for name, function in unit.callables_table.items():
        if isinstance(function, lp.CallableKernel) and name != entry and name in unit.callables_table:
            unit = lp.inline_callable_kernel(unit, name)
    unit = lp.expand_subst(unit) if unit.default_entrypoint.substitutions else unit
    unit = apply_single_writer_dependency_heuristic(unit, warn_if_used=False)
    return unit.with_kernel(keep_empty_sums(unit.default_entrypoint))


def typed(unit: Any) -> Any:
    """With every type inferred. Raises `InputError` naming the arguments whose types are needed."""
    knl = unit.default_entrypoint
    sizes = size_names(knl)
    knl = knl.copy(args=[a.copy(dtype=knl.index_dtype) if a.name in sizes and a.dtype is None else a for a in knl.args])
    unit, written = unit.with_kernel(knl), knl.get_written_variables()
    missing = [arg.name for arg in knl.args if arg.dtype is None and (arg.name not in written or arg.is_input)]
    if needed := [name for name in missing if name not in written]:
        raise _no_dtype(needed)
    try:
        return lp.infer_unknown_types(unit, expect_completion=True)
    except lp.LoopyError as error:
        raise (_no_dtype(missing) if missing else error) from None


def _no_dtype(names: list[str]) -> InputError:
    example = ", ".join(f"{name!r}: np.float32" for name in names)
    return InputError(f"no dtype for {', '.join(names)}. Pass inputs, or use `loopy.add_dtypes(knl, {{{example}}})`.")


def prepare(unit: Any) -> Any:
    unit = typed(flattened(unit))
    knl = assign_automatic_axes(unit.default_entrypoint, unit.callables_table)
    # The runtime applies arrays' offsets, and we make the copies for jammed loops ourselves: hide both from loopy.
    args = [arg.copy(offset=0) if getattr(arg, "offset", 0) is lp.auto else arg for arg in knl.args]
    jammed = {name: iname for name, iname in knl.inames.items() if iname.tags_of_type((IlpBaseTag, VectorizeTag))}
    bare = {name: iname.copy(tags=frozenset()) for name, iname in jammed.items()}
    unit = lp.preprocess_kernel(unit.with_kernel(knl.copy(args=args, inames={**knl.inames, **bare})))
    for rule in (
        check.check_for_inactive_iname_access,
        check.check_write_destinations,
        check.check_variable_access_ordered,
    ):
        rule(unit)
    knl = unit.default_entrypoint
    return unit.with_kernel(knl.copy(inames={name: jammed.get(name, iname) for name, iname in knl.inames.items()}))
