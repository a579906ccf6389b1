"""A Task: the kernel, sizes, inputs and reference that `tune` was given, checked and made complete."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import loopy as lp
import numpy as np

from loopwright.backends.arguments import layout_of, serving_strides, to_scalar
from loopwright.backends.device import Device
from loopwright.backends.limits import check_limits, check_memory
from loopwright.backends.numpy_arrays import as_host_array, leaves
from loopwright.backends.open_arrays import check_reach, reach_names
from loopwright.backends.parts import put_together, taken_apart, wholes_of
from loopwright.backends.program import Array, Program, Reach
from loopwright.backends.sizes import check_assumptions, check_values, infer_sizes
from loopwright.backends.source_text import uses_tf32
from loopwright.common.dtypes import finfo, number_kind
from loopwright.common.errors import DeviceError, InputError, Rejected, UnknownSize, unknown
from loopwright.ir.intake.callees import has_callees
from loopwright.ir.intake.separate_axes import separated
from loopwright.ir.interface import parts_of, with_named_strides
from loopwright.ir.prepare import Kernel, flattened, quiet_loopy
from loopwright.ir.variables import declared_dtype
from loopwright.kernels.problem import Problem
from loopwright.search.checks.inputs import layouts_at, needed_inputs, to_host
from loopwright.search.checks.kernel_facts import Analysis
from loopwright.search.checks.own_tolerance import OwnTolerance
from loopwright.search.regions.baselines import baseline_of, check_length
from loopwright.search.workers.cases import Case, Layout
from loopwright.search.workers.spilling import in_memory, spilled
from loopwright.transforms.schedule import Schedule


class NoWork(InputError):
    """Every output is empty."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    name: str
    schedule: Schedule
    """Untransformed, with every dtype and size."""
    program: Program
    """The baseline's."""
    sizes: dict[str, int]
    device: Device
    analysis: Analysis
    given: dict[str, Any]
    """The inputs that are not generated."""
    has_own_arrays: bool
    """Whether the user gave floating-point arrays, which may be too regular to show a fault."""
    reference: Callable[..., Any] | None
    problem: Problem | None
    cold_cache: bool = False
    tolerance: OwnTolerance | None = None
    is_for_call: bool = False
    """Whether it is `autotuned`'s, where Ctrl-C ends the user's program and does not say that the search will do."""
    is_first_plan: bool = False
    """Whether its winner meets no rivals."""

    def is_provisional(self, interrupted: bool = False) -> bool:
        """Whether its winner must not keep a later process from searching."""
        return self.is_first_plan or (interrupted and self.is_for_call)

    def __post_init__(self) -> None:
        if self.tolerance:
            object.__setattr__(self, "schedule", self.tolerance.granted(self.schedule))

    @property
    def reaches(self) -> dict[str, Reach]:
        """What a winner must know of the arrays that have no shape, to tell which calls it covers."""
        arrays = (array for array in self.program.arrays if array.shape is None)
        return {a.name: replace(a.reach, tuned_count=self.given[a.name].size) for a in arrays if a.reach}

    def admit(self, program: Program) -> None:
        """Raise `Rejected` unless a candidate's `program` can stand in for the baseline on this device."""
        try:
            check_assumptions(program, self.sizes)
            if difference := self.interface_change(program, self.sizes):
                raise Rejected(difference)
            if uses_tf32(program) and not (self.tolerance or uses_tf32(self.program)):
                raise Rejected('it rounds factors to TF32. To allow that, pass tolerance="tf32"')
            check_limits(program, self.device, self.sizes)
            check_memory(program, self.device, self.sizes)
        except (InputError, DeviceError) as error:
            raise Rejected(str(error)) from None

    def interface_change(self, program: Program, sizes: Mapping[str, int]) -> str:
        """How `program` differs from the baseline in the arguments that it takes at `sizes`. Empty if it does not."""
        known = {argument.name: argument for argument in self.program.arguments}
        for argument in program.arguments:
            if (original := known.get(argument.name)) is None:
                return f"it takes an argument {argument.name!r} that the untransformed kernel does not"
            if (type(argument), argument.numpy_dtype) != (type(original), original.numpy_dtype):
                return f"it changes the type of {argument.name!r} from {original.type_name} to {argument.type_name}"
        ours, theirs = layouts_at(self.program, sizes, self.given), layouts_at(program, sizes, self.given)
        for name, layout in theirs.items():
            strides = zip(layout.shape, layout.strides, ours[name].strides, strict=False)
            if layout.shape != ours[name].shape or any(length > 1 and new != old for length, new, old in strides):
                return f"it changes the shape or the layout of {name!r}"
        outputs = {array.name for array in program.arrays if array.is_output}
        lost = [array.name for array in self.program.arrays if array.is_output and array.name not in outputs]
        return f"it has no output {lost[0]!r}" if lost else ""

    def call_reference(self, case: Case) -> dict[str, np.ndarray]:
        """The reference's outputs for `case`, flat and in its own precision. It gets copies of the inputs."""
        assert self.reference is not None
        arguments = {
            name: _dense_copy(case.layouts[name], value) if name in case.layouts else value
            for name, value in case.values.items()
        }
        wholes, extras = wholes_of(self.program), {**self.given, **case.sizes}
        owners = {part: whole for whole, parts in wholes.items() for part in parts.values()}
        extras |= {name: value for name, value in arguments.items() if name in owners}
        arguments = put_together(wholes, arguments) | {n: v for n, v in arguments.items() if n not in owners}
        with np.errstate(all="ignore"):
            answer = self.reference(**_accepted(self.reference, arguments, extras))
        named = tuple(dict.fromkeys(owners.get(name, name) for name in case.outputs))
        is_by_parts = isinstance(answer, Mapping) and not answer.keys().isdisjoint(owners)
        outputs = {}
        for name, value in taken_apart(wholes, _by_name(answer, case.outputs if is_by_parts else named)).items():
            array, layout = np.asarray(to_host(f"{name} of the reference", value)), case.layouts[name]
            if array.shape != layout.shape and not array.size == layout.count == 1:
                raise InputError(f"the reference gives {name!r} the shape {array.shape}, and the kernel {layout.shape}")
            if array.dtype.kind == "c" and layout.dtype.kind != "c":
                raise InputError(f"the reference gives complex numbers for {name!r}, which is {layout.dtype}")
            if array.dtype.names != layout.dtype.names:
                raise InputError(f"the reference gives {name!r} the dtype {array.dtype}, and the kernel {layout.dtype}")
            dtype = None if array.dtype.names else np.result_type(array.dtype, layout.dtype)
            outputs[name] = spilled(layout.pack(array, dtype))
        return outputs


Tunable = Kernel | Schedule | Problem | Task


def make_task(knl: Tunable, sizes: Any, inputs: Any, reference: Any, device: Device, cold_cache: bool = False) -> Task:
    """A Task is taken as it is, so that one reading of a large kernel serves both `lookup` and `tune`."""
    if isinstance(knl, Task):
        if knl.device == device:
            return knl
        moved = make_task(knl.schedule, knl.sizes, knl.given, reference, device, cold_cache)
        return replace(moved, is_for_call=knl.is_for_call, is_first_plan=knl.is_first_plan)
    check_length(knl)
    problem = knl if isinstance(knl, Problem) else None
    sizes, inputs = as_dict("sizes", sizes, "{'n': 1000}"), as_dict("inputs", inputs, "{'x': x}")
    if reference is not None and not callable(reference):
        raise InputError(f"reference must be a function of the inputs, not {type(reference).__name__}")
    sizes = {name: _whole(name, value) for name, value in sizes.items()}
    if problem:
        for name, value in sizes.items():
            if {**problem.settings, **problem.sizes}.get(name) != value:
                raise InputError(f"a Problem has its own sizes: pass {name}={value} to lw.kernels.get instead")
        sizes = dict(problem.sizes)

    schedule = knl if isinstance(knl, Schedule) else Schedule(knl.kernel if isinstance(knl, Problem) else knl)
    sizes = {**(schedule.sizes or {}), **sizes}
    declared = schedule.kernel.default_entrypoint.arg_dict
    for name in sizes:
        if name not in declared or hasattr(declared[name], "shape"):
            raise InputError(unknown("size", name, [a for a in declared if not hasattr(declared[a], "shape")]))
    inputs, hosted, schedule = typed_by_inputs(schedule, sizes, inputs)
    kernel, named = schedule.kernel, with_named_strides(schedule.kernel.default_entrypoint)
    kernel = kernel if named is kernel.default_entrypoint else kernel.with_kernel(named)
    unsized = Schedule(kernel, device=device)
    program = baseline_of(unsized, device.target)
    if not any(array.is_output for array in program.arrays):
        raise InputError(f"{program.name} writes to no argument, so there is nothing to check or to tune")

    given: dict[str, Any] = {}
    for argument in program.arguments:
        name = argument.name
        if isinstance(argument, Array):
            if name in inputs:
                given[name] = _as_array(argument, inputs[name], hosted[name])
        elif name in inputs or name in sizes:
            value = to_scalar(argument, hosted[name] if name in inputs else sizes[name])
            if name in sizes and value != sizes[name]:
                raise InputError(f"{name} is {sizes[name]} in sizes and {value} in inputs")
            if argument.is_size:
                sizes[name] = _whole(name, value)
            else:
                given[name] = value
    has_own_arrays = any(
        number_kind(leaf.dtype) in "fc" for value in given.values() if value.ndim for _, leaf in leaves(value)
    )
    sizes = _all_sizes(program, sizes, given)
    if not problem:  # An einsum may be empty, as in NumPy. Its candidates are checked at other sizes.
        _check_has_work(program, sizes, given)
    check_assumptions(program, sizes)
    check_memory(program, device, sizes)
    if problem:
        given = {**{name: value for name, value in problem.inputs().items() if name not in sizes}, **given}

    schedule = unsized._noting(_sizes=dict(sizes))  # The code does not depend on them, so it is not generated again.
    analysis = Analysis(as_analysed(schedule.kernel))
    if asked := [name for name in needed_inputs(program) if name in analysis.indices and name not in given]:
        raise InputError(
            f"{', '.join(map(repr, asked))} decide{'s' * (len(asked) == 1)} addresses or loop bounds, so random values "
            f"would not be safe. Pass inputs={{{', '.join(f'{name!r}: ...' for name in asked)}}}."
        )
    numbers = sizes | {name: value for name, value in given.items() if np.ndim(value) == 0}
    check_values(program, numbers)
    for array, layout in zip(program.arrays, layouts_at(program, sizes, given).values(), strict=True):
        if reach_names(array) <= numbers.keys():
            check_reach(program, array, 0, layout.count, numbers)
    return Task(
        name=problem.name if problem else program.name,
        schedule=schedule,
        program=program,
        sizes=sizes,
        device=device,
        analysis=analysis,
        given=given,
        has_own_arrays=has_own_arrays,
        reference=reference or (problem.reference if problem else None),
        problem=problem,
        cold_cache=cold_cache,
    )


def typed_by_inputs(
    schedule: Schedule, sizes: dict[str, int], inputs: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], Schedule]:
    """The inputs by the Program's names, the same on the host, and the schedule with the dtypes that they show."""
    knl = schedule.kernel.default_entrypoint
    with quiet_loopy(InputError):
        wholes, declared = parts_of(knl), knl.arg_dict
    owners = {part: whole for whole, parts in wholes.items() for part in parts.values()}
    for name in inputs:
        if name not in declared and name not in owners:
            raise InputError(unknown("argument", name, declared))
    inputs, hosted = taken_apart(wholes, inputs), {}
    for name, value in inputs.items():
        dtype = declared_dtype(declared[owners.get(name, name)])
        spells_structs = dtype is not None and dtype.names and isinstance(value, list | tuple)
        hosted[name] = to_host(name, value, dtype if spells_structs else None)
    bounds = {name: 0 for name in knl.all_params() if name in declared}
    shown = {owners.get(name, name): value for name, value in hosted.items()}
    return inputs, hosted, schedule.with_dtypes(_missing_dtypes(declared, bounds | sizes | shown))


def as_analysed(unit: lp.TranslationUnit) -> lp.TranslationUnit:
    """With the statements of its callees, and with arrays named as in the Program."""
    with quiet_loopy():
        return separated(flattened(unit)) if has_callees(unit) or parts_of(unit.default_entrypoint) else unit


def as_dict(what: str, value: Any, example: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{what} must be a dict by name, such as {example}, not {type(value).__name__}")
    return dict(value or {})


def _whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value).is_integer():
        raise InputError(f"size {name!r} must be a whole number, not {value!r}")
    return int(float(value)) if not isinstance(value, numbers.Integral) else int(value)


def _missing_dtypes(declared: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, np.dtype]:
    """Python's own floats follow the arrays, as in NumPy: `alpha=0.5` does not turn a float32 kernel to double."""
    typed = [getattr(argument.dtype, "numpy_dtype", None) for argument in declared.values()]
    typed += [value.dtype for value in values.values() if hasattr(value, "dtype")]
    reals = [finfo(dtype).dtype for dtype in typed if dtype is not None and number_kind(dtype) in "fc"]
    real = np.result_type(np.float32, *reals) if reals else np.dtype(np.float64)
    dtypes = {}
    for name, value in values.items():
        if not hasattr(declared[name].dtype, "numpy_dtype"):
            if hasattr(value, "dtype"):
                dtypes[name] = value.dtype.newbyteorder("=")
            elif isinstance(value, int):
                dtypes[name] = np.dtype(np.int32 if abs(value) < 1 << 31 else np.int64)
            else:
                dtypes[name] = np.result_type(real, value)
    return dtypes


def _as_array(array: Array, original: Any, hosted: Any) -> np.ndarray:
    host = as_host_array(replace(array, is_output=False), original if isinstance(original, list | tuple) else hosted)
    if host.dtype.newbyteorder("=") != array.numpy_dtype:
        cure = f" Pass {array.name}.astype(np.{array.dtype})." * (not array.members)
        raise InputError(f"input {array.name!r} is {host.dtype}, and the kernel takes {array.type_name}.{cure}")
    return host


def _all_sizes(program: Program, sizes: dict[str, int], given: dict[str, Any]) -> dict[str, int]:
    lying = {array: layout_of(given[array.name]) for array in program.arrays if array.name in given}
    shapes = {array.name: layout.shape for array, layout in lying.items()}
    strides = {array.name: serving_strides(array, layout) for array, layout in lying.items()}
    try:
        return infer_sizes(
            program, shapes, strides, {name: sizes[name] for name in program.size_names if name in sizes}
        )
    except UnknownSize:
        example = ", ".join(f"{name!r}: ..." for name in program.size_names if name not in sizes)
        raise InputError(f"{program.name} needs its sizes. Pass sizes={{{example}}}, or arrays in inputs=.") from None


def _check_has_work(program: Program, sizes: dict[str, int], given: dict[str, Any]) -> None:
    layouts = layouts_at(program, sizes, given)
    if not any(layouts[array.name].count for array in program.arrays if array.is_output):
        at = ", ".join(f"{name}={value}" for name, value in sizes.items())
        raise NoWork(f"every output is empty at {at}, so there is nothing to time. Use sizes of 1 or more.")


def _dense_copy(layout: Layout, flat: np.ndarray) -> np.ndarray:
    array = layout.unpack(in_memory(flat))
    return array if layout.is_dense else np.array(array)


def _accepted(function: Callable[..., Any], inputs: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    """The inputs that `function` takes, and any of `extras` that it asks for by name."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return inputs
    parameters = signature.parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {
        name: np.copy(value) if np.ndim(value) else value for name, value in extras.items() if name in parameters
    }
    arguments |= {name: value for name, value in inputs.items() if takes_all or name in parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"the reference is called with {', '.join(inputs)} by name, but: {error}") from None
    return arguments


def _by_name(answer: Any, outputs: tuple[str, ...]) -> Mapping[str, Any]:
    if isinstance(answer, Mapping) and answer:
        for name in answer:
            if name not in outputs:
                raise InputError(
                    f"the reference returned {name!r}, but the kernel has {unknown('output', name, outputs)}"
                )
        return answer
    if isinstance(answer, tuple | list) and len(answer) == len(outputs):
        return dict(zip(outputs, answer, strict=True))
    if len(outputs) == 1 and not (answer is None or isinstance(answer, tuple | Mapping)):
        return {outputs[0]: answer}
    raise InputError(
        f"the reference must return {', '.join(outputs)}, as a dict by name or a tuple in that order. "
        f"It returned {type(answer).__name__}."
    )
