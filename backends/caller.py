"""The one path from a call's arguments to a launch. Exported modules carry a copy.

A `Caller` checks the arguments, infers the sizes, allocates the outputs, and copies whichever arrays the kernel cannot
use where they lie. All that depends only on shapes is worked out once, and kept as a `CallPlan`.
"""

import ctypes
import itertools
import operator
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.backends.arguments import (
    ArrayLayout,
    call_sizes,
    check_names,
    dense_strides,
    layout_of,
    needed_layouts,
    own_strides,
    serving_strides,
    share_elements,
    to_scalar,
)
from loopwright.backends.forks import use_driver
from loopwright.backends.numpy_arrays import as_host_array, new_array, note_write
from loopwright.backends.open_arrays import check_reach, reach_names
from loopwright.backends.program import Array, Program, Scalar
from loopwright.backends.sizes import Sizes, check_values, names, walk
from loopwright.common.errors import InputError

MAX_PLANS = 256

Values = dict[str, Any]
"""Arrays and numbers, by the names of the kernel's arguments."""

Choose = Callable[[Sizes], Program]
"""Gives the Program to run at some sizes, or raises the reason why none can."""

Allocator = Callable[[Any], Any]
"""Makes an array. It is given one of the call's own arrays to take after, or None."""

Launcher = Callable[[Values, dict[str, int]], None]
"""Starts all the launches, given the call's arguments, and the address of every array."""

_WHOLE_NUMBERS = (int, np.integer)
_ALIGNED_FROM = 4096
"""Bytes from which a new NumPy array is worth starting on a cache line."""

_first_byte, _address_of = (ctypes.c_char * 0).from_buffer, ctypes.addressof


@dataclass(frozen=True, slots=True)
class CallPlan:
    """A call with given shapes and strides, checked and ready to repeat."""

    layouts: dict[str, ArrayLayout]
    """As the kernel needs each array."""
    resident: dict[str, ArrayLayout]
    """As each array lies that was passed in, and is on the device already."""
    new: list[tuple[str, Allocator]]
    clears: bool
    """Whether new arrays need zeros: where a sum is empty or a launch is skipped, they may stay unwritten."""
    located: list[str]
    """The resident arrays, and the new ones that are made on the device."""
    misplaced: frozenset[str]
    """The arrays that need a copy, whatever their addresses."""
    alignments: list[tuple[str, int]]
    pairs: list[tuple[str, str, int, int]]
    """Each resident output with every other resident array, and the distances between which the two may collide."""
    check: Callable[[Values], None] | None
    """Refuses what follows from arguments other than sizes, and so may differ from call to call."""
    launch: Launcher


_callers: "weakref.WeakSet[Caller]" = weakref.WeakSet()


def _forget_all_plans() -> None:
    """A plan holds a count of threads, or a driver's objects, which a forked child cannot use."""
    for caller in _callers:
        _abandoned.append(caller._plans)
        caller.forget_plans()


_abandoned: list[object] = []
"""To free a driver's objects is to call the driver."""

os.register_at_fork(after_in_child=_forget_all_plans)


class Caller(ABC):
    """Calls on one kind of array, on one device. Every Program that `choose` gives has the arguments of `interface`."""

    array_type: type | None = None
    """The usual type of the arrays that it `holds`."""

    can_copy = True
    """Whether it can copy the arrays that it `holds`."""

    driver: str | None = None
    """The one that it gives work to, as `use_driver` names it."""

    fetches = True
    """Whether new outputs are NumPy's in a call that has no array which it `holds`."""

    keeps_gaps = False
    """Whether an array that it `holds` is read with its gaps where the kernel declares no axes, as under loopy."""

    signature: Callable[[Any], Any] = operator.attrgetter("shape", "strides", "dtype")
    """All that a plan depends on in an array. That is never its address."""

    def __init__(self, interface: Program, defaults: Sizes, choose: Choose) -> None:
        self._interface, self._defaults, self._choose = interface, defaults, choose
        self._arrays = {array.name: array for array in interface.arrays}
        self._sizes = {arg.name: arg for arg in interface.arguments if isinstance(arg, Scalar) and arg.is_size}
        self._outputs = [array.name for array in interface.arrays if array.is_output]
        self._plans: dict[tuple[Any, ...], CallPlan] = {}
        self._latest: tuple[list[Any], CallPlan | None] = [], None
        _callers.add(self)

    @abstractmethod
    def holds(self, value: Any) -> bool:
        """Whether `value` is an array in the device's memory. All others come and go by way of NumPy."""

    def describe(self, array: Array, value: Any) -> tuple[ArrayLayout, bool]:
        """How an array that it holds lies, and whether a kernel could use that memory as it is."""
        return layout_of(value), True

    def strides(self, array: Array, layout: ArrayLayout) -> tuple[int, ...]:
        """In elements: those to offer for an array that it holds, to a kernel that takes strides as sizes."""
        return serving_strides(array, layout)

    def offset(self, array: Array, value: Any) -> int:
        """The element of its buffer at which an array that it holds starts. It is asked if the kernel has an offset."""
        return 0

    @abstractmethod
    def locate(self, names: Iterable[str], values: Values) -> dict[str, int]:
        """The address of each array's first element, in one address space."""

    @abstractmethod
    def allocator(self, layout: ArrayLayout) -> Allocator:
        """Its arrays need not be cleared."""

    @abstractmethod
    def assign(self, destination: Any, source: Any) -> None:
        """Copy between arrays of one shape. One of the two may be NumPy's, and `source` may be the number 0."""

    @abstractmethod
    def launcher(self, program: Program, sizes: Sizes) -> Launcher:
        """It supplies the sizes and the temporaries, and converts the other numbers with `to_scalar`."""

    def __call__(self, args: Values) -> Values:
        """The outputs, by name. Those that were passed in are the caller's own objects."""
        check_names(self._interface, args)
        plain = args.copy()
        for name, value in args.items():
            if name in self._arrays and not self.holds(value):
                plain[name] = as_host_array(self._arrays[name], value)
            elif name in self._sizes and not isinstance(value, _WHOLE_NUMBERS):
                plain[name] = to_scalar(self._sizes[name], value)
        written = [name for name in self._outputs if name in args]
        for first, second in itertools.combinations([name for name in written if not self.holds(plain[name])], 2):
            if np.shares_memory(plain[first], plain[second]):
                raise _overlap(first, second)
        if (plan := self._plans.get(key := tuple(self._key(plain, layout_of)))) is None:
            plan = self._plan(plain)
            if len(self._plans) >= MAX_PLANS:
                self.forget_plans()
            self._plans[key] = plan
        outputs = self.run(plan, plain)
        for name in written:
            if plain[name] is not args[name]:
                note_write(args[name])
                outputs[name] = args[name]
        return outputs

    def repeat(self, args: Values) -> Values | None:
        """Run a call like an earlier one that had only resident arrays. Else do nothing, and give None."""
        key, (latest, plan) = self._key(args), self._latest
        if plan is None or key != latest:  # Comparing takes a fraction of the time that hashing does.
            plan = self._plans.get(tuple(key))
            self._latest = key, plan
        return None if plan is None else self.run(plan, args)

    def forget_plans(self) -> None:
        self._plans, self._latest = {}, ([], None)

    def _key(self, args: Values, host_signature: Callable[[Any], Any] | None = None) -> list[Any]:
        """It has a None for each argument that is not yet checked and converted, and then finds no plan."""
        key: list[Any] = []
        arrays, array_type, signature = self._arrays, self.array_type, self.signature
        for name, value in args.items():
            key.append(name)
            if name in arrays:
                if type(value) is array_type or self.holds(value):
                    key.append(signature(value))
                else:
                    key.append(host_signature and ("host", host_signature(value)))
            elif name in self._sizes:
                key.append(value if isinstance(value, _WHOLE_NUMBERS) else None)
        return key

    def _plan(self, args: Values) -> CallPlan:
        if self.driver:
            use_driver(self.driver)
        given, resident, strides, offsets, misplaced = {}, {}, {}, {}, set()
        for name, array in self._arrays.items():
            if name not in args:
                continue
            if self.holds(args[name]):
                layout, is_usable = self.describe(array, args[name])
                resident[name], strides[name] = layout, self.strides(array, layout)
                if array.offset:
                    offsets[name] = self.offset(array, args[name])
            else:
                layout, is_usable = layout_of(args[name]), False
                strides[name] = dense_strides(array, layout.shape)
            if isinstance(args[name], np.ndarray) and not layout.dtype.isnative:
                layout, is_usable = layout._replace(dtype=layout.dtype.newbyteorder("=")), False
            if array.declared_lengths is None:
                own = own_strides(layout, self.keeps_gaps and name in resident)
                strides[name] = dense_strides(array, layout.shape) if own is None else own
            given[name] = layout
            if not is_usable:
                misplaced.add(name)
        sizes = call_sizes(self._interface, given, strides, offsets, args, self._defaults)
        program = self._choose(sizes)
        never_copied, with_gaps = (() if self.can_copy else resident), (resident if self.keeps_gaps else ())
        layouts = needed_layouts(self._interface, sizes, given, never_copied, with_gaps)
        check = self._checked(program, sizes, layouts, offsets)
        misplaced.update(name for name, layout in given.items() if not layouts[name].matches(layout))

        # Outputs are NumPy's, and so start at zero, unless an argument is a device array.
        new, is_on_host = [name for name in layouts if name not in args], self.array_type is np.ndarray
        are_fetched = self.fetches and not (resident or is_on_host)
        allocator = _host_allocator if are_fetched else self.allocator
        has_empty = any(0 in layout.shape for layout in layouts.values())
        reaches = {name: layout.reach for name, layout in resident.items() if 0 not in layout.shape}
        return CallPlan(
            layouts=layouts,
            resident=resident,
            new=[(name, allocator(layouts[name])) for name in new],
            clears=not (is_on_host or are_fetched) and (has_empty or next(walk(program, sizes), None) is None),
            located=[] if are_fetched else [*resident, *new],
            misplaced=frozenset(layouts if are_fetched else misplaced),
            alignments=[(name, self._arrays[name].alignment) for name in reaches],
            pairs=[
                (output, other, reaches[output][0] - reaches[other][1], reaches[output][1] - reaches[other][0])
                for output, other in itertools.permutations(reaches, 2)
                if output in self._outputs
            ],
            check=check,
            launch=_with_sizes(self.launcher(program, sizes), program, sizes),
        )

    def _checked(
        self, program: Program, sizes: Sizes, layouts: dict[str, ArrayLayout], offsets: dict[str, int]
    ) -> Callable[[Values], None] | None:
        """Check what the sizes decide of the arrays' bounds, and give the check of what they do not."""
        interface = self._interface
        arrays = [array for array in interface.arrays if array.reach]
        used = frozenset().union(*map(reach_names, arrays), *map(names, program.value_assumptions)) - sizes.keys()
        others = [argument for argument in interface.arguments if argument.name in used]

        def check(values: Values) -> None:
            numbers: Values = {**self._defaults, **sizes}  # A winner may have fixed a size, and take it no more.
            for each in others:
                if isinstance(each, Scalar):
                    numbers[each.name] = to_scalar(each, values[each.name])
                elif isinstance(values.get(each.name), np.ndarray):  # To read a device's array would be to wait.
                    numbers[each.name] = values[each.name][()]
            check_values(program, numbers)
            for array in arrays:
                check_reach(interface, array, offsets.get(array.name, 0), layouts[array.name].extent, numbers)

        if others:
            return check
        check({})
        return None

    def run(self, plan: CallPlan, values: Values) -> Values:
        """It adds the new arrays to `values`. Each microsecond here is added to every launch."""
        if plan.check:
            plan.check(values)
        for name, allocate in plan.new:
            values[name] = allocate(values[plan.located[0]] if plan.resident else None)
            if plan.clears:
                self.assign(values[name], 0)
        at, moved = self.locate(plan.located, values), plan.misplaced
        for name, alignment in plan.alignments:
            if at[name] % alignment:
                moved |= {name}
        for output, other, low, high in plan.pairs:
            if low < at[other] - at[output] < high and share_elements(
                at[output], plan.resident[output], at[other], plan.resident[other]
            ):
                if other in self._outputs:
                    raise _overlap(output, other)
                moved |= {other}
        if moved:
            self._run_on_copies(plan, values, moved)
        else:
            plan.launch(values, at)
        outputs = {}
        for name in self._outputs:
            outputs[name] = values[name]
        return outputs

    def _run_on_copies(self, plan: CallPlan, values: Values, moved: frozenset[str]) -> None:
        """Outputs are copied in too, so that elements which the kernel skips keep their values."""
        copies = values | {name: self.copy_of(name, values[name], plan.layouts[name]) for name in moved}
        plan.launch(copies, self.locate(plan.layouts, copies))
        for name in moved.intersection(self._outputs):
            self.assign(values[name], copies[name])

    def copy_of(self, name: str, value: Any, layout: ArrayLayout) -> Any:
        self.assign(copy := self.allocator(layout)(None), value)
        return copy


def _with_sizes(launch: Launcher, program: Program, sizes: dict[str, int]) -> Launcher:
    """What is a size to the interface may be a plain number to one of its variants."""
    if sizes.keys() <= {*program.size_names}:
        return launch
    return lambda values, addresses: launch(values | sizes, addresses)


def _overlap(first: str, second: str) -> InputError:
    return InputError(f"outputs {first!r} and {second!r} overlap in memory. Give each its own array.")


def _host_allocator(layout: ArrayLayout) -> Allocator:
    shape, _, dtype = layout
    # OpenCL's vector types, which are structs to NumPy, may need more alignment than NumPy gives.
    if layout.nbytes < _ALIGNED_FROM and not dtype.names and layout == layout_of(np.empty(shape, dtype)):
        return lambda like: np.zeros(shape, dtype)
    return lambda like: new_array(layout)


class HostCaller(Caller):
    """Calls that work in NumPy's own arrays. New ones start at zero."""

    array_type = np.ndarray

    def holds(self, value: Any) -> bool:
        return type(value) is np.ndarray

    def locate(self, names: Iterable[str], values: Values) -> dict[str, int]:
        addresses = {}
        for name in names:
            try:
                addresses[name] = _address_of(_first_byte(values[name]))  # Three times as fast, where it applies.
            except (TypeError, ValueError):  # It has gaps, or is read-only, which an output must not be.
                array = values[name] if name not in self._outputs else as_host_array(self._arrays[name], values[name])
                addresses[name] = array.ctypes.data
        return addresses

    def describe(self, array: Array, value: Any) -> tuple[ArrayLayout, bool]:
        return layout_of(as_host_array(array, value)), True

    def allocator(self, layout: ArrayLayout) -> Allocator:
        return _host_allocator(layout)

    def assign(self, destination: Any, source: Any) -> None:
        destination[...] = source
