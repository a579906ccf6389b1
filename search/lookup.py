"""`lookup`: the stored winner, with no search."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from loopwright import kernels
from loopwright.backends.call import Compiled
from loopwright.backends.device import Device
from loopwright.backends.devices import resolve
from loopwright.backends.opencl.width_probe import is_in_doubt, present
from loopwright.backends.portfolio import Variant, is_alike, spell_device
from loopwright.common.errors import BuildError, Error, InputError
from loopwright.kernels.problem import Problem
from loopwright.search import driver
from loopwright.search.dispatch.learning import distance
from loopwright.search.rechecking import first_right
from loopwright.search.result import home_of
from loopwright.search.store.archive import Archive, Tuned, exists
from loopwright.search.store.database import default_path
from loopwright.search.task import Tunable, as_dict, make_task
from loopwright.search.trial import BASELINE, Trial, as_params, pack_program
from loopwright.search.workers.build_service import kernel_key
from loopwright.transforms.schedule import Schedule

_CURE = "Tune it first, or pass tune=True."


class NotTuned(Error, LookupError):
    """The store holds no winner for this kernel, these sizes and this device."""


def lookup(
    knl: Tunable,
    *,
    sizes: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    device: Any = None,
    store: Any = None,
    tune: bool = False,
    **options: Any,
) -> Trial:
    """The stored winner for a kernel at these sizes on this device. Nothing is searched or timed.

    A winner stored before its driver was found to get wide vectors wrong is first checked and timed again, once.

    :param knl: a library kernel's name, a Problem or a loopy kernel.
    :param sizes: as for `tune`. With a library kernel's name, its sizes and options.
    :param inputs: as for `tune`: they may give sizes and dtypes.
    :param tune: whether to tune if there is no winner, with `options` as `tune` takes them. Else `NotTuned` is raised.
    """
    if not isinstance(tune, bool):
        raise InputError(f"tune must be True or False, not {tune!r}")
    if options and not tune:
        raise InputError(f"lookup takes {', '.join(options)} only with tune=True")
    if isinstance(knl, str):
        knl, sizes = kernels.get(knl, **as_dict("sizes", sizes, "{'n': 1000}")), None
    described = resolve(device)
    try:
        tuned, variant, plain = find(knl, sizes, inputs, described, store, _CURE)
    except NotTuned:
        if not tune:
            raise
        return driver.tune(knl, sizes=sizes, inputs=inputs, device=device, store=store, **options).best
    assert tuned.winner is not None
    steps = variant.steps
    return Trial(
        recipe=variant.recipe,
        params=as_params(variant.params),
        status="ok",
        is_finalist=True,
        is_reused=True,
        **{name: tuned.winner[name] for name in ("seconds", "spread", "runs")},
        _packed_program=pack_program(variant.program),
        _make_schedule=functools.partial(_replayed, plain, steps) if steps or variant.recipe == BASELINE else None,
        _compile=functools.partial(Compiled, device=home_of(device, described), sizes=tuned.sizes),
    )


def find(
    knl: Tunable, sizes: Any, inputs: Any, device: Device | None, store: Any, cure: str
) -> tuple[Tuned, Variant, Schedule]:
    """The best stored task, its winner and the untransformed schedule. With no `device`, just one may have a winner.

    A task is this kernel's if its baseline has the same digest, which holds in every process while the generator
    writes the same code. An equal `kernel_key` is enough too, and needs no code, but may depend on the hash seed.
    """
    if isinstance(knl, Problem) and not sizes:
        name, plain = knl.name, Schedule(knl.kernel, knl.sizes, device)
    else:
        task = make_task(knl, sizes, inputs, None, device or Device(global_bytes=1 << 62, max_array_bytes=1 << 62))
        name, plain = task.name, task.schedule
    key = kernel_key(plain.kernel)
    settings = knl.settings if isinstance(knl, Problem) and knl.settings else plain.sizes
    wanted = f"no winner is stored for {name}{_spell(settings)}" + (f" on {device.name}" if device else "")
    if not exists(store):
        where = "store=False keeps none" if store is False else f"{default_path() if store in (None, True) else store}"
        raise NotTuned(f"{wanted}: there is no store ({where}). {cure}")

    def is_this_kernel(tuned: Tuned) -> bool:
        try:
            is_same = key is not None and tuned.kernel == key
            return is_same or tuned.baseline == plain.program(tuned.device.target).digest()
        except BuildError:  # This kernel has no code for that device.
            return False

    with contextlib.closing(Archive(store)) as archive:
        named = [tuned for tuned in archive.tuned(name) if tuned.winner]
        same = [tuned for tuned in named if tuned.sizes == plain.sizes and is_this_kernel(tuned)]
        if found := [tuned for tuned in same if device is None or is_alike(tuned.device, device)]:
            if not all(is_alike(tuned.device, found[0].device) for tuned in found):
                raise InputError(f"{name} has winners on several devices. Choose from {_devices(found)}.")
            found.sort(key=lambda tuned: (tuned.seconds, tuned.key))
            here = device or present(found[0].device)
            if here is None or not all(is_in_doubt(tuned.device, here) for tuned in found):
                best = next(tuned for tuned in found if here is None or not is_in_doubt(tuned.device, here))
                return best, archive.variant(best), plain
            outcome = first_right(make_task(knl, sizes, inputs, None, here), found, archive)
            if not isinstance(outcome, str):
                return *outcome, plain
            raise NotTuned(
                f"the winner for {name}{_spell(settings)} was stored before {here.driver} was found to get wide "
                f"vectors wrong on {here.name}, and fails when checked again: {outcome.rstrip('.')}. {cure}"
            )
    if same:
        raise NotTuned(f"{wanted}. There is one on {_devices(same)}. {cure}")
    near = sorted(filter(is_this_kernel, named), key=lambda tuned: distance(plain.sizes, tuned.sizes))
    if near:
        listed = ";".join(list(dict.fromkeys(_spell(tuned.described) for tuned in near))[:3])
        raise NotTuned(f"{wanted}. The nearest are at{listed}. {cure}")
    others = f" The {len(named)} of that name are for other dtypes, options or versions of it." if named else ""
    raise NotTuned(f"{wanted}.{others} {cure}")


def _replayed(plain: Schedule, steps: str | None) -> Schedule:
    return plain if steps is None else Schedule.from_json(plain, steps)


def _spell(settings: Mapping[str, Any]) -> str:
    return "".join(f" {name}={value}" for name, value in settings.items() if value is not None)


def _devices(tasks: list[Tuned]) -> str:
    return " and ".join(dict.fromkeys(spell_device(tuned.device) for tuned in tasks))
