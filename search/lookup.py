"""`lookup`: the stored winner, with no search."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopwright import kernels
from loopwright.backends.call import Compiled
from loopwright.backends.device import Device
from loopwright.backends.devices import native_device, resolve
from loopwright.backends.open_arrays import with_reaches
from loopwright.backends.opencl.width_probe import is_in_doubt, present
from loopwright.backends.portfolio import Variant, is_alike, spell_device
from loopwright.common.conditions import Conditions
from loopwright.common.errors import BuildError, DeviceError, Error, InputError
from loopwright.kernels.problem import Problem
from loopwright.search import driver
from loopwright.search.checks.own_tolerance import OwnTolerance, as_tolerance
from loopwright.search.conditions import Terms
from loopwright.search.dispatch.learning import distance
from loopwright.search.plan import check_workers
from loopwright.search.rechecking import first_right
from loopwright.search.regions.baselines import baseline_of
from loopwright.search.result import home_of
from loopwright.search.store.archive import Archive, Tuned, exists
from loopwright.search.store.database import default_path
from loopwright.search.task import Task, Tunable, as_dict, make_task
from loopwright.search.trial import BASELINE, Trial, as_params, pack_program
from loopwright.search.workers.build_service import kernel_key, promised_by
from loopwright.transforms.recipe import Recipe
from loopwright.transforms.schedule import Schedule

_CURE = "Tune it first, or pass tune=True."
_OUTDATED = "was stored by a release that wrote other code for this kernel"

Found = tuple[Tuned, Variant, Schedule]


class NotTuned(Error, LookupError):
    """The store holds no winner for this kernel, these sizes and this device."""


def lookup(
    knl: Tunable,
    *,
    sizes: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    device: Any = None,
    store: Any = None,
    tolerance: Any = None,
    tune: bool = False,
    **options: Any,
) -> Trial:
    """The stored winner for a kernel at these sizes on this device. Nothing is searched or timed.

    A winner that rests on `assume_independent` is served only if `knl` is a Schedule that makes the same promise.
    One stored before its driver was found to get wide vectors wrong, or before the generator changed its reading of
    the kernel, is first checked and timed again, once. Where OpenCL on the host's CPU has no winner, the native one
    that `autotuned` has stored is served.

    :param knl: a library kernel's name, a Problem or a loopy kernel.
    :param sizes: as for `tune`. With a library kernel's name, its sizes and options.
    :param inputs: as for `tune`: they may give sizes and dtypes.
    :param tolerance: as for `tune`. A winner checked with a tolerance is served only if this is at least as loose.
    :param tune: whether to tune if there is no winner, with `options` as `tune` takes them. Else `NotTuned` is raised.
    """
    if not isinstance(tune, bool):
        raise InputError(f"tune must be True or False, not {tune!r}")
    if options and not tune:
        raise InputError(f"lookup takes {', '.join(options)} only with tune=True")
    if isinstance(knl, str):
        knl, sizes = kernels.get(knl, **as_dict("sizes", sizes, "{'n': 1000}")), None
    described = resolve(device)
    tolerance, recipes = as_tolerance(tolerance), recipes_among(options.get("recipe"))
    check_workers(options.get("workers"))
    on = functools.partial(find, knl, sizes, inputs, store=store, cure=_CURE, tolerance=tolerance, recipes=recipes)
    try:
        tuned, variant, plain = _as_autotuned_would(on, described, store)
        if tune and tuned.is_provisional:
            raise NotTuned("its rivals may work by now")
    except NotTuned:
        if not tune:
            raise
        options |= {"sizes": sizes, "inputs": inputs, "device": device, "store": store, "tolerance": tolerance}
        return driver.tune(knl, **options).best
    assert tuned.winner is not None
    steps, caller = variant.steps, Compiled
    if variant.program.target != described.target:
        from loopwright.backends.opencl.queued import NativeOnQueues

        caller = NativeOnQueues
    return Trial(
        recipe=variant.recipe,
        params=as_params(variant.params),
        status="ok",
        is_finalist=True,
        is_reused=True,
        conditions=variant.conditions,
        **{name: tuned.winner[name] for name in ("seconds", "spread", "runs")},
        _packed_program=pack_program(variant.program),
        _make_schedule=functools.partial(_replayed, plain, steps) if steps or variant.recipe == BASELINE else None,
        _compile=functools.partial(caller, device=home_of(device, described), sizes=tuned.sizes),
    )


def native_twin(device: Device) -> Device | None:
    """The native device, if `device` is OpenCL's on the same cores and a C compiler works."""
    with contextlib.suppress(DeviceError):
        if (device.target, device.kind) == ("opencl", "cpu"):
            return native if device.compute_units >= (native := native_device()).compute_units else None
    return None


def _as_autotuned_would(on: Callable[[Device], Found], device: Device, store: Any) -> Found:
    """What is found `on` the device, or else what `autotuned` has stored for its native twin."""
    try:
        return on(device)
    except NotTuned:
        if not exists(store):
            raise
        with contextlib.closing(Archive(store)) as archive, contextlib.suppress(NotTuned, BuildError):
            if (called := archive.tasks_for_calls()) and (twin := native_twin(device)):
                tuned, *_ = found = on(twin)
                if {"baseline": tuned.baseline, "sizes": tuned.sizes} in called:
                    return found
        raise


def recipes_among(given: Any) -> list[Recipe]:
    """Of `tune`'s argument `recipe`."""
    return [each for each in (given if isinstance(given, list | tuple) else [given]) if isinstance(each, Recipe)]


def find(
    knl: Tunable,
    sizes: Any,
    inputs: Any,
    device: Device | None,
    store: Any,
    cure: str,
    tolerance: OwnTolerance | None = None,
    recipes: Sequence[Recipe] = (),
) -> Found:
    """The best stored task, its winner and the untransformed schedule. With no `device`, just one may have a winner.

    A task is this kernel's if its baseline has the same digest, which holds in every process while the generator
    writes the same code. If only its `kernel_key` is equal, an earlier generator may have misread the kernel.
    """
    if isinstance(knl, Problem) and not sizes:
        name, plain, reaches = knl.name, Schedule(knl.kernel, knl.sizes, device), {}
        baselines = {}
    else:
        task = make_task(knl, sizes, inputs, None, device or Device(global_bytes=1 << 62, max_array_bytes=1 << 62))
        name, plain, reaches = task.name, task.schedule, task.reaches
        baselines = {task.program.target: task.program.digest()}
    subject = name + _spell(knl.settings if isinstance(knl, Problem) and knl.settings else plain.sizes)
    wanted = f"no winner is stored for {subject}" + (f" on {device.name}" if device else "")
    if not exists(store):
        where = "store=False keeps none" if store is False else f"{default_path() if store in (None, True) else store}"
        raise NotTuned(f"{wanted}: there is no store ({where}). {cure}")
    terms, key = (
        Terms(plain, {**as_dict("sizes", sizes, ""), **as_dict("inputs", inputs, "")}, tolerance, recipes),
        kernel_key(plain.kernel),
    )

    def is_current(tuned: Tuned) -> bool:
        target = tuned.device.target
        try:
            if target not in baselines:
                baselines[target] = baseline_of(plain, target).digest()
            # The release that recorded no conditions cut no baseline into launches, however many nests it had.
            is_uncut = tuned.winner is not None and "conditions" not in tuned.winner
            return tuned.baseline == baselines[target] or (
                is_uncut and tuned.baseline == plain.program(target).digest()
            )
        except BuildError:  # This kernel has no code for that device.
            return False

    def is_this_kernel(tuned: Tuned) -> bool:
        return (key is not None and tuned.kernel == key) or is_current(tuned)

    with contextlib.closing(Archive(store)) as archive:
        named = [tuned for tuned in archive.tuned(name) if tuned.winner]
        same = [tuned for tuned in named if tuned.sizes == plain.sizes and is_this_kernel(tuned)]
        if found := [tuned for tuned in same if device is None or is_alike(tuned.device, device)]:
            if not all(is_alike(tuned.device, found[0].device) for tuned in found):
                raise InputError(f"{name} has winners on several devices. Choose from {_devices(found)}.")
            here = device or present(found[0].device)
            try:
                accepted = _accepted(found, terms, archive)
                sound = [
                    won for won in accepted if is_current(won[0]) and not (here and is_in_doubt(won[0].device, here))
                ]
                if not sound and here is None:
                    raise _Unfit(f"{_OUTDATED}, and its device is not here to check it again")
                if not sound and here:
                    task = dataclasses.replace(make_task(knl, sizes, inputs, None, here), tolerance=tolerance)
                    sound = [_checked_again(task, accepted, archive)]
            except _Unfit as why:
                raise NotTuned(f"the winner for {subject} {str(why).rstrip('.')}. {cure}") from None
            tuned, variant = sound[0]
            return tuned, dataclasses.replace(variant, program=with_reaches(variant.program, reaches)), plain
    if same:
        raise NotTuned(f"{wanted}. There is one on {_devices(same)}. {cure}")
    near = sorted(filter(is_this_kernel, named), key=lambda tuned: distance(plain.sizes, tuned.sizes))
    if near:
        listed = ";".join(list(dict.fromkeys(_spell(tuned.described) for tuned in near))[:3])
        raise NotTuned(f"{wanted}. The nearest are at{listed}. {cure}")
    others = f" The {len(named)} of that name are for other dtypes, options or versions of it." if named else ""
    raise NotTuned(f"{wanted}.{others} {cure}")


class _Unfit(Exception):
    """Why no stored winner can be served. It follows the words "the winner"."""


def _accepted(found: Sequence[Tuned], terms: Terms, archive: Archive) -> list[tuple[Tuned, Variant]]:
    """The winners whose conditions the caller accepts, the best first."""
    accepted, objections = [], []
    searches = [search for tuned in found for search in tuned.by_search()]
    for tuned in sorted(searches, key=lambda tuned: (tuned.is_provisional, tuned.seconds, tuned.key)):
        variant = archive.variant(tuned)
        objection = terms.objection(variant)
        if tuned.winner and "conditions" not in tuned.winner:
            objection = objection or terms.objection_to_unrecorded(variant)
            promised = Conditions(independent=promised_by(terms.schedule))
            variant = dataclasses.replace(variant, conditions=Conditions.joined([variant.conditions, promised]))
        if objection:
            objections.append(objection)
        else:
            accepted.append((tuned, variant))
    if not accepted:
        raise _Unfit(objections[0])
    return accepted


def _checked_again(task: Task, accepted: Sequence[tuple[Tuned, Variant]], archive: Archive) -> tuple[Tuned, Variant]:
    device = task.device
    variants = [variant for tuned, variant in accepted if tuned.baseline == task.program.digest()]
    why = f"was stored before {device.driver} was found to get wide vectors wrong on {device.name}"
    if not variants:
        why, variants = _OUTDATED, [_generated_anew(task, variant) for _, variant in accepted]
    if isinstance(outcome := first_right(task, variants, archive), str):
        raise _Unfit(f"{why}, and fails when checked again: {outcome}")
    return outcome


def _generated_anew(task: Task, variant: Variant) -> Variant:
    """Where its steps cannot be repeated, the stored code has to pass the checks as it is."""
    if variant.recipe == BASELINE:
        return dataclasses.replace(variant, program=task.program)
    with contextlib.suppress(Error):
        if variant.steps:
            return dataclasses.replace(variant, program=_replayed(task.schedule, variant.steps).program())
    return dataclasses.replace(variant, steps=None)


def _replayed(plain: Schedule, steps: str | None) -> Schedule:
    return plain if steps is None else Schedule.from_json(plain, steps)


def _spell(settings: Mapping[str, Any]) -> str:
    return "".join(f" {name}={value}" for name, value in settings.items() if value is not None)


def _devices(tasks: list[Tuned]) -> str:
    return " and ".join(dict.fromkeys(spell_device(tuned.device) for tuned in tasks))
