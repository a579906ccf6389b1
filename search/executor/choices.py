"""Which Program a call runs, where the user has given the code: a Schedule, a Trial, a result or a dispatcher."""

import dataclasses
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import loopy as lp
import numpy as np

from loopwright.backends.device import NATIVE, Device
from loopwright.backends.devices import resolve
from loopwright.backends.numpy_arrays import in_place
from loopwright.backends.parts import Wholes, wholes_of
from loopwright.backends.program import Array, Program
from loopwright.common.errors import InputError
from loopwright.search.dispatch.dispatcher import Dispatcher
from loopwright.search.failures import FailureWarning
from loopwright.search.lookup import native_twin
from loopwright.search.result import Result
from loopwright.search.task import typed_by_inputs
from loopwright.search.trial import Trial
from loopwright.transforms.schedule import Schedule

Args = Mapping[str, Any]


def signature_of(args: Args) -> tuple[Any, ...]:
    """The names, shapes and types."""
    return tuple([(name, *_shape_and_type(name, value)) for name, value in args.items()])


def _shape_and_type(name: str, value: Any) -> tuple[Any, Any]:
    if hasattr(value, "dtype"):
        return value.shape, value.dtype
    if isinstance(value, int | float | complex):
        return (), type(value)
    array = in_place(name, value)
    return (array.shape, array.dtype) if hasattr(array, "dtype") else (np.shape(array), type(array))


@dataclasses.dataclass(kw_only=True, eq=False)
class Choice:
    program: Program | None
    """None where loopy's own executor has to run the kernel."""
    device: Device | None = None
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The arguments that are constants in the program, with their values."""
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    """For sizes that a call gives as numbers: the least and the most for which it stays the choice."""
    made_for: tuple[Any, ...] = ()
    """The signature of the call."""
    warning: str = ""

    def covers_numbers(self, args: Args) -> bool:
        if not (self.ranges or self.fixed):
            return True
        is_in_range = all(low <= args[name] <= high for name, (low, high) in self.ranges.items())
        return is_in_range and all(args.get(name, value) == value for name, value in self.fixed.items())

    def was_made_for(self, args: Args) -> bool:
        return self.made_for == signature_of(args) and all(args[name] == self.sizes[name] for name in self.ranges)

    def warn(self) -> None:
        """Once."""
        if warning := self.warning:
            self.warning = ""
            warnings.warn(warning, FailureWarning, stacklevel=5)


class Chooser(ABC):
    """It pickles, and holds nothing of a queue."""

    @property
    def wholes(self) -> Wholes:
        """The arguments with `sep` axes, if the kernel does not show them."""
        return {}

    @abstractmethod
    def identity(self) -> bytes:
        """Equal only for choosers that can stand in for each other."""

    @abstractmethod
    def for_kernel(self, unit: lp.TranslationUnit) -> "Chooser":
        """For the kernel as it is when its executor is made, which may be after further transformations."""

    def recall(self, queue: Any, args: Args) -> Choice | None:
        """An earlier choice that may serve this call too."""
        return None

    @abstractmethod
    def choose(self, queue: Any, args: Args) -> Choice: ...


def devices_for(queue: Any, spec: Any) -> list[Device]:
    """Where a call's code may run, the best first. The native device comes before a queue that has the same cores."""
    if spec is not None or queue is None:
        return [resolve(NATIVE if spec is None else spec)]
    return [native, own] if (native := native_twin(own := resolve(queue))) else [own]


def plain_device(spec: Any) -> Any:
    """`spec`, in a form that pickles."""
    return spec if spec is None or isinstance(spec, str | Device) else resolve(spec)


def with_arrays(args: Args, change: Callable[[Any], Any]) -> dict[str, Any]:
    """With `change` applied to pyopencl's arrays."""
    return {name: change(value) if hasattr(value, "base_data") else value for name, value in args.items()}


class AsItIs(Chooser):
    unit: lp.TranslationUnit
    """What loopy and its users see."""

    def for_kernel(self, unit: lp.TranslationUnit) -> Chooser:
        def meaning(knl: lp.LoopKernel) -> tuple[Any, ...]:
            return knl.domains, knl.instructions, knl.substitutions, [arg.name for arg in knl.args]

        if meaning(unit.default_entrypoint) != meaning(self.unit.default_entrypoint):
            raise InputError(
                f"{unit.default_entrypoint.name} was transformed after `autotuned` had fixed the code that it runs. "
                "Transform it first, or give `autotuned` the kernel."
            )
        return self


def as_it_is(x: Any, options: Mapping[str, Any]) -> AsItIs | None:
    """None if `x` is not of a kind that runs as it is."""
    if not isinstance(x, Schedule | Trial | Result | Dispatcher):
        return None
    if strays := sorted(options.keys() - ({"device"} if isinstance(x, Schedule) else set())):
        cure = " To tune it, pass its `kernel`." * isinstance(x, Schedule | Trial)
        raise InputError(f"a {type(x).__name__} runs as it is, so `autotuned` takes no {', '.join(strays)}.{cure}")
    if isinstance(x, Schedule):
        return _OfSchedule(x, plain_device(options.get("device")))
    return _OfDispatcher(x) if isinstance(x, Dispatcher) else _OfTrial(x.best if isinstance(x, Result) else x)


class _OfSchedule(AsItIs):
    def __init__(self, schedule: Schedule, device: Any) -> None:
        planned = schedule._device
        self.unit, self._schedule = schedule.kernel, schedule
        self._device = device or (planned if planned and planned.id.startswith((NATIVE, "opencl:")) else None)

    def identity(self) -> bytes:
        return repr((self._schedule, self._schedule.sizes, self._device)).encode()

    def choose(self, queue: Any, args: Args) -> Choice:
        stand_ins = with_arrays(args, lambda array: np.empty(0, array.dtype))
        typed = typed_by_inputs(self._schedule, self._schedule.sizes, stand_ins)[2]
        device = devices_for(queue, self._device)[0]
        program = typed.compile(device).program
        return Choice(program=program, device=device, sizes=typed.sizes, made_for=signature_of(args))


class _OfTrial(AsItIs):
    def __init__(self, trial: Trial) -> None:
        compiled: Any = trial._compiled
        self._choice = Choice(
            program=compiled.program,
            device=resolve(compiled._device),
            sizes=compiled._sizes,
            fixed=trial.conditions.fixed,
        )
        self.unit = trial.schedule._origin if trial.schedule else _stand_in(compiled.program)

    @property
    def wholes(self) -> Wholes:
        assert self._choice.program is not None
        return wholes_of(self._choice.program)

    def identity(self) -> bytes:
        choice = self._choice
        return repr((choice.program and choice.program.digest(), choice.sizes, choice.device)).encode()

    def choose(self, queue: Any, args: Args) -> Choice:
        for name, value in self._choice.fixed.items():
            if args.get(name, value) != value:
                raise InputError(f"this winner has {name}={value} built in, and the call gives {args[name]}")
        return self._choice


class _OfDispatcher(AsItIs):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.unit, self._dispatcher = _stand_in(dispatcher._portfolios[0].interface), dispatcher

    @property
    def wholes(self) -> Wholes:
        return self._dispatcher._wholes

    def identity(self) -> bytes:
        return repr([portfolio.to_dict() for portfolio in self._dispatcher._portfolios]).encode()

    def choose(self, queue: Any, args: Args) -> Choice:
        device = self._dispatcher.device
        device = resolve(queue) if queue is not None and device.target == "opencl" else device
        portfolio, sizes = self._dispatcher._read(args)
        return Choice(
            program=portfolio.variants[portfolio.choose(sizes, device)].program,
            device=device,
            sizes={**portfolio.defaults, **{name: sizes[name] for name in sizes.keys() & args.keys()}},
            ranges={name: (sizes[name], sizes[name]) for name in sizes.keys() & args.keys()},
            made_for=signature_of(args),
        )


def _stand_in(program: Program) -> lp.TranslationUnit:
    """For code whose kernel is lost. It has the arguments, and under another target it does not build."""
    arguments = [
        lp.GlobalArg(each.name, each.numpy_dtype, None, is_input=each.is_input, is_output=each.is_output)
        if isinstance(each, Array)
        else lp.ValueArg(each.name, each.numpy_dtype)
        for each in program.arguments
    ]
    refusal = lp.CInstruction([], "#error only the target that lw.autotuned gave it can run this kernel")
    return lp.make_kernel("{ : }", [refusal], arguments, name=program.name, lang_version=(2018, 2))
