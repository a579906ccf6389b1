"""Which Program a call runs, where the user has given a kernel: a stored winner, a first plan, or a search's winner."""

import contextlib
import dataclasses
import inspect
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

import cloudpickle
import loopy as lp
import numpy as np

from loopwright.backends.device import Device
from loopwright.backends.open_arrays import with_reaches
from loopwright.backends.portfolio import Variant, device_from, is_alike
from loopwright.common.dtypes import number_kind
from loopwright.common.errors import BuildError, InputError, unknown
from loopwright.ir.linear import is_integer
from loopwright.search import driver
from loopwright.search.call_log import LOG
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.executor.choices import (
    Args,
    Choice,
    Chooser,
    devices_for,
    plain_device,
    signature_of,
    with_arrays,
)
from loopwright.search.executor.first_plan import first_plan, may_run_within, searched
from loopwright.search.lookup import NotTuned, find, recipes_among
from loopwright.search.plan import DEFAULT_TIME_LIMIT, check_limits, check_workers
from loopwright.search.store.archive import Archive, exists
from loopwright.search.store.database import path_of
from loopwright.search.store.locks import turn_to_search
from loopwright.search.strategies import NAMES
from loopwright.search.task import NoWork, Task, make_task

_CALLS_TO_REPAY = 50_000
"""A kernel is cheap if this many calls of its first plan take less time than a search would."""
_SECONDS_FOR_A_CANDIDATE = 1.0
_GROWTH, _SMALL = 4, 1024
"""A choice serves later calls whose arrays and sizes are at most `_GROWTH` times its own, or times `_SMALL`."""
_OPTIONS = inspect.signature(driver.tune).parameters.keys() - {"knl", "sizes", "inputs"}
_OWN_SEARCH = ("recipe", "space", "reference")


class Tuner(Chooser):
    def __init__(self, options: Mapping[str, Any], unit: lp.TranslationUnit | None = None) -> None:
        self._options, self._unit = _checked(options), unit
        self._by_kernel: list[Tuner] = []
        """`TranslationUnit.__call__` makes a new executor every time."""
        self._choices: list[tuple[Any, Choice]] = []
        """With the queue's device, the latest first."""
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options | {"progress": None}, self._unit)

    def identity(self) -> bytes:
        def spelt(value: Any) -> Any:
            with contextlib.suppress(Exception):  # What cannot be pickled is known by its address.
                return value if isinstance(value, str | int | float) else cloudpickle.dumps(value)
            return id(value)

        names = sorted(self._options.keys() - {"progress"})
        return repr([(name, spelt(self._options[name])) for name in names]).encode()

    def for_kernel(self, unit: lp.TranslationUnit) -> Chooser:
        with self._lock:
            if (tuner := next((each for each in self._by_kernel if each._unit == unit), None)) is None:
                self._by_kernel.append(tuner := Tuner(self._options, unit))
        return tuner

    def recall(self, queue: Any, args: Args) -> Choice | None:
        signature = signature_of(args)
        here = [choice for device, choice in self._choices if device == (queue and queue.device)]
        serving = [choice for choice in here if _serves(choice, signature) and choice.covers_numbers(args)]
        return next((choice for choice in serving if choice.was_made_for(args)), serving[0] if serving else None)

    def choose(self, queue: Any, args: Args) -> Choice:
        with self._lock:
            if (choice := self.recall(queue, args)) is None or not choice.was_made_for(args):
                choice = self._choose(queue, args)
                self._choices.insert(0, (queue and queue.device, choice))
        return choice

    def _choose(self, queue: Any, args: Args) -> Choice:
        assert self._unit is not None
        inputs = dict(args)
        if queue is not None:
            from loopwright.backends.opencl.queued import fetched

            inputs = with_arrays(args, lambda array: fetched(queue, array))
        devices, refusals = devices_for(queue, self._options.get("device")), []
        for at, device in enumerate(devices):
            try:
                task, variant = self._winner(inputs, device, devices[at + 1 :])
            except (InputError, BuildError) as error:
                refusals.append(error)
                if isinstance(error, InputError):  # Another device would not take the kernel either.
                    break
                continue
            stated = {name: size for name, size in task.sizes.items() if name in args}
            return Choice(
                program=with_reaches(variant.program, task.reaches),
                device=task.device,
                sizes=task.sizes,
                fixed=variant.conditions.fixed,
                ranges={name: (-math.inf, _GROWTH * max(size, _SMALL)) for name, size in stated.items()},
                made_for=signature_of(args),
            )
        if self._is_own_search:
            raise refusals[0]
        warning = f"{self._unit.default_entrypoint.name} runs under loopy, untuned: {refusals[0]}"
        bounds = self._unit.default_entrypoint.all_params()
        stated = {name: args[name] for name in bounds if is_integer(args.get(name))}
        return Choice(
            program=None,
            sizes=stated,
            ranges={name: (size, size) for name, size in stated.items()},
            made_for=signature_of(args),
            warning="" if isinstance(refusals[0], NoWork) else warning,
        )

    @property
    def _is_own_search(self) -> bool:
        return any(name in self._options for name in _OWN_SEARCH)

    def _task(self, inputs: Args, device: Device) -> Task:
        assert self._unit is not None
        options = self._options
        task = make_task(self._unit, None, inputs, options.get("reference"), device, options.get("cold_cache", False))
        tolerance = as_tolerance(options.get("tolerance"))
        return _with_telling_inputs(dataclasses.replace(task, tolerance=tolerance, is_for_call=True))

    def _winner(self, inputs: Args, device: Device, others: list[Device]) -> tuple[Task, Variant]:
        """On `device`, unless only one of the `others` has a winner."""
        options, began = self._options, time.monotonic()
        task, store = self._task(inputs, device), options.get("store")
        if variant := self._stored(task):
            return task, variant
        for other in filter(lambda other: _has_tasks(store, task, other), others):
            if variant := self._stored(elsewhere := self._task(inputs, other)):
                return elsewhere, variant
        with turn_to_search(store, (task.program.digest(), sorted(task.sizes.items()), device.name)) as waited:
            if variant := self._stored(task):
                return task, variant
            if may_run_within(task, cheap := self._cheap_seconds(device)):
                variant, seconds = first_plan(task, options, cheap)
                if seconds < cheap:
                    return task, variant
            if time_limit := _limits_among(options)[1]:
                spent = time.monotonic() - began - waited
                options = options | {"time_limit": max(time_limit - spent, time_limit / 2)}
            LOG.info("%s: A search begins.", task.name)
            return task, searched(task, options)[0]

    def _stored(self, task: Task) -> Variant | None:
        recipes = recipes_among(self._options.get("recipe"))
        try:
            store = self._options.get("store")
            tuned, variant, _ = find(task, None, task.given, task.device, store, "", task.tolerance, recipes)
        except NotTuned:
            return None
        if tuned.is_provisional and tuned.seconds >= self._cheap_seconds(task.device):
            return None
        LOG.info("%s: %s takes %.3g ms, from the store.", task.name, variant.label, 1e3 * tuned.seconds)
        return variant

    def _cheap_seconds(self, device: Device) -> float:
        """A first plan that takes less gets no search. A simulator's times say nothing."""
        if self._is_own_search or device.kind == "simulator":
            return 0.0 if self._is_own_search else math.inf
        budget, time_limit, _ = _limits_among(self._options)
        lengths = [time_limit, budget and budget * _SECONDS_FOR_A_CANDIDATE]
        return min(filter(None, lengths), default=DEFAULT_TIME_LIMIT) / _CALLS_TO_REPAY


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """A mistake in these shows where they were written, and not at some later call."""
    for name in options:
        if name in ("sizes", "inputs"):
            raise InputError(f"autotuned takes no {name}: they are those of the kernel's first call")
        if name not in _OPTIONS:
            raise InputError(f"autotuned has {unknown('option', name, _OPTIONS)}")
    _limits_among(options)
    check_workers(options.get("workers"))
    as_tolerance(options.get("tolerance"))
    path_of(options.get("store"))
    if isinstance(strategy := options.get("strategy"), str) and strategy not in NAMES:
        raise InputError(unknown("strategy name", strategy, NAMES))
    options = {**options, "device": plain_device(options.get("device"))}
    return {name: value for name, value in options.items() if value is not None or name == "seed"}


def _limits_among(options: Mapping[str, Any]) -> tuple[int | None, float | None, float]:
    budget, time_limit, timeout, strategy = map(options.get, ("budget", "time_limit", "timeout", "strategy"))
    return check_limits(budget, time_limit, timeout, strategy)


def _serves(choice: Choice, signature: tuple[Any, ...]) -> bool:
    if choice.program is None or len(signature) != len(choice.made_for):
        return choice.made_for == signature
    made_for = {name: (math.prod(shape), kind) for name, shape, kind in choice.made_for}
    return all(
        name in made_for and kind == made_for[name][1] and math.prod(shape) <= _GROWTH * max(made_for[name][0], _SMALL)
        for name, shape, kind in signature
    )


def _has_tasks(store: Any, task: Task, device: Device) -> bool:
    if not exists(store):
        return False
    with contextlib.closing(Archive(store)) as archive:
        return any(is_alike(device_from(row["device"]), device) for row in archive.tasks(task.name))


def _with_telling_inputs(task: Task) -> Task:
    """Simulations start from fields that are zero or constant, on which a wrong candidate gives the right answer.

    So such an array is generated in its place, unless addresses or bounds depend on it.
    """
    if task.analysis.is_opaque:
        return task
    shaped = {array.name for array in task.program.arrays if array.shape is not None} - task.analysis.indices
    arrays = {name: task.given[name] for name in shaped & task.given.keys()}
    floats = {name: array for name, array in arrays.items() if number_kind(array.dtype) in "fc"}
    blank = {name for name, array in floats.items() if array.size > 1 and np.all(array == array.flat[0])}
    return dataclasses.replace(task, given={name: value for name, value in task.given.items() if name not in blank})
