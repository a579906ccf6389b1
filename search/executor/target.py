"""`autotuned`: a kernel whose target makes our executor in place of loopy's."""

import dataclasses
import functools
import hashlib
from typing import Any

import cloudpickle
import loopy as lp
from constantdict import constantdict

from loopwright.common.errors import InputError
from loopwright.ir.prepare import as_unit
from loopwright.search.executor.calls import Executor
from loopwright.search.executor.choices import Chooser, as_it_is
from loopwright.search.executor.tuning import Tuner


def autotuned(x: Any, **tune_options: Any) -> lp.TranslationUnit:
    """A `TranslationUnit` that runs tuned code. It is called as any other: ``unit.executor(context)(queue, ...)``.

    :param x: a kernel, which is tuned at its first call unless the store has a winner. Or a Schedule, a Trial, a
        result or a dispatcher, which runs as it is.
    :param tune_options: those of `tune`, less `sizes` and `inputs`, which the call gives. On a CPU's queue the
        default `device` is the native one, which works in the queue's buffers.
    """
    if isinstance(x, lp.TranslationUnit | lp.LoopKernel):
        unit = x if isinstance(x, lp.TranslationUnit) else as_unit(x)
        chooser: Chooser = Tuner(tune_options)
    elif given := as_it_is(x, tune_options):
        unit, chooser = given.unit, given
    else:
        raise InputError(
            f"autotuned takes a loopy kernel, a Schedule, a Trial, a result or a dispatcher, not {type(x).__name__}"
        )
    plain = unit.target.plain if isinstance(unit.target, _Autotuned) else unit.target
    return _with_target(unit, _autotuned_target(plain, chooser))


class _Autotuned:
    """Mixed into the class of the kernel's own target, so that loopy finds the same types and functions."""

    plain: lp.TargetBase
    chooser: Chooser
    chooser_key: str

    def get_kernel_executor(self, t_unit: lp.TranslationUnit, /, *args: Any, entrypoint: str, **_: Any) -> Executor:
        plain = _with_target(t_unit, self.plain).with_entrypoints(frozenset([entrypoint]))
        return Executor(t_unit, entrypoint, plain, self.chooser.for_kernel(plain))

    def __reduce__(self) -> tuple[Any, ...]:
        """Recipes may be lambdas, which plain pickle refuses."""
        return _unpickled_target, (self.plain, cloudpickle.dumps(self.chooser), self.chooser_key)


@functools.cache
def _target_class(plain: type[lp.TargetBase]) -> type:
    fields = {name: (*getattr(plain, name), "chooser_key") for name in ("hash_fields", "comparison_fields")}
    return type(f"Autotuned{plain.__name__}", (_Autotuned, plain), fields)


def _autotuned_target(plain: lp.TargetBase, chooser: Chooser, key: str | None = None) -> lp.TargetBase:
    target: Any = object.__new__(_target_class(type(plain)))
    # Not the digests that loopy and pytools have noted on `plain`.
    vars(target).update({name: value for name, value in vars(plain).items() if "_hash_" not in name})
    target.plain, target.chooser = plain, chooser
    target.chooser_key = key or hashlib.sha256(chooser.identity()).hexdigest()
    return target


def _unpickled_target(plain: lp.TargetBase, chooser: bytes, key: str) -> lp.TargetBase:
    return _autotuned_target(plain, cloudpickle.loads(chooser), key)


def _with_target(unit: lp.TranslationUnit, target: lp.TargetBase) -> lp.TranslationUnit:
    """Unlike `unit.copy`, this takes a kernel that has been preprocessed."""
    table = {
        name: each.copy(subkernel=each.subkernel.copy(target=target)) if isinstance(each, lp.CallableKernel) else each
        for name, each in unit.callables_table.items()
    }
    return dataclasses.replace(unit, callables_table=constantdict(table), target=target)
