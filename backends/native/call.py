"""The user's call on the native device. All that depends only on shapes is worked out once, and kept."""

import ctypes
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.backends import cpu, numpy_arrays
from loopwright.backends.arguments import ArrayLayout, check_names, layout_of, shape_call, temporary_bytes, to_scalar
from loopwright.backends.native import library
from loopwright.backends.native.runtime import describe
from loopwright.backends.program import Array, Program, Scalar
from loopwright.backends.sizes import Sizes
from loopwright.common.errors import InputError

MAX_PLANS = 256

_ALIGNED_FROM = 4096
"""Bytes from which a new output is worth starting on a cache line."""

_first_byte, _address_of = (ctypes.c_char * 0).from_buffer, ctypes.addressof
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class HostCall:
    """`Compiled`'s work for a Program in C. Arrays are used where they lie."""

    def __init__(self, program: Program, defaults: Sizes) -> None:
        self._program, self._defaults = program, defaults
        self._arrays = {array.name: array for array in program.arrays}
        self._sizes = {arg.name: arg for arg in program.arguments if isinstance(arg, Scalar) and arg.is_size}
        self._plans: dict[tuple[Any, ...], _Prepared] = {}

    def repeat(self, args: dict[str, Any]) -> dict[str, Any] | None:
        """Run a call like an earlier one, on plain NumPy arrays that need no copy. Else do nothing, and give None."""
        try:
            prepared = self._plans.get(self._key(args))
        except TypeError:  # A list for a size, say.
            return None
        return prepared.run(args) if prepared else None

    def __call__(self, args: dict[str, Any]) -> dict[str, Any]:
        program = self._program
        check_names(program, args)
        given = {
            name: numpy_arrays.as_host_array(array, args[name]) for name, array in self._arrays.items() if name in args
        }
        # A size stays as it is given where it can, so that `repeat` finds the plan.
        odd = [name for name in self._sizes if name in args and not isinstance(args[name], int | np.integer)]
        plain = args | given | {name: to_scalar(self._sizes[name], args[name]) for name in odd}
        outputs = self._prepared(plain).run(plain)
        if outputs is None:
            outputs = self._with_copies(plain, given)
        return numpy_arrays.as_given(outputs, args, is_alike=True)

    def _key(self, args: dict[str, Any]) -> tuple[Any, ...]:
        key: list[Any] = [_forks]
        arrays, sizes = self._arrays, self._sizes
        for name, value in args.items():
            if type(value) is np.ndarray and name in arrays:
                key += name, value.shape, value.strides, value.dtype
            else:
                key += (name, type(value), value) if name in sizes else (name,)
        return tuple(key)

    def _prepared(self, args: dict[str, Any]) -> "_Prepared":
        prepared = self._plans.get(key := self._key(args))
        if prepared is None:
            prepared = _Prepared(self._program, args, self._defaults)
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            self._plans[key] = prepared
        return prepared

    def _with_copies(self, args: dict[str, Any], given: dict[str, np.ndarray]) -> dict[str, Any]:
        """For arrays that do not lie as the kernel needs, and inputs that overlap an output."""
        numpy_arrays.check_outputs_apart(self._program, given)
        prepared, copies = self._prepared(args), {}
        written = {name: value for name, value in given.items() if self._arrays[name].is_output}
        for name, value in given.items():
            is_overwritten = name not in written and any(np.may_share_memory(value, each) for each in written.values())
            if name in prepared.misplaced or is_overwritten or not value.flags.aligned:
                copies[name] = _new(prepared.layouts[name])
                copies[name][...] = value
        outputs = prepared.run(args | copies, is_checked=True)
        assert outputs is not None
        for name in copies.keys() & written.keys():
            written[name][...] = copies[name]
        return outputs


def _new(layout: ArrayLayout) -> np.ndarray:
    return numpy_arrays.view_as(numpy_arrays.zeros(layout.nbytes), layout)


class _Prepared:
    """A call with given shapes and strides, checked and ready to repeat."""

    def __init__(self, program: Program, args: Mapping[str, Any], defaults: Sizes) -> None:
        sizes, self.layouts = shape_call(program, describe(), args, defaults)
        self._library, self._pack = library.library_of(program), library.packer(program).pack
        self._threads = cpu.thread_count()
        self._temporaries, self._scratch_bytes = library.offsets(
            temporary_bytes(program, sizes), self._threads * self._library.scratch_bytes
        )
        self._outputs = [array.name for array in program.arrays if array.is_output]
        self.misplaced: set[str] = set()
        self._fields: list[Any] = []
        self._given: list[tuple[str, int, int, bool]] = []
        self._new: list[tuple[str, int, Any]] = []
        self._numbers: list[tuple[str, int, Scalar, type | None, float]] = []
        places = {}
        for argument in program.arguments:
            name = argument.name
            places[name] = at = len(self._fields)
            if isinstance(argument, Array):
                self._fields.append(0)
                self._place(argument, at, args.get(name))
            elif argument.is_size:
                self._fields.append(sizes[name])
            else:
                self._fields += library.fields_of(to_scalar(argument, 0))
                dtype = np.dtype(argument.dtype)  # Values that need no check are packed as they are.
                largest = float(np.finfo(dtype).max) if dtype in (np.float32, np.float64) else 0.0
                self._numbers.append((name, at, argument, None if dtype.kind == "c" else dtype.type, largest))
        # Each output that was passed in, paired with every other array: the distances at which they may collide.
        spans = {name: self.layouts[name].nbytes for name, *_ in self._given if self.layouts[name].nbytes}
        self._pairs = [
            (places[output], places[other], -spans[other], spans[output])
            for output in spans
            for other in spans
            if output in self._outputs and other != output
        ]

    def _place(self, array: Array, at: int, value: np.ndarray | None) -> None:
        name, layout = array.name, self.layouts[array.name]
        if value is None:
            is_small = layout.nbytes < _ALIGNED_FROM and layout == layout_of(np.empty(layout.shape, layout.dtype))
            plain = functools.partial(np.zeros, layout.shape, layout.dtype)
            self._new.append((name, at, plain if is_small else functools.partial(_new, layout)))
            return
        if array.is_output and layout_of(value).folds:
            raise InputError(f"{name!r} is written to, but its strides put several elements in one place.")
        if value.dtype != layout.dtype or not layout.matches(layout_of(value)):
            self.misplaced.add(name)
        self._given.append((name, at, layout.dtype.alignment, array.is_output))

    def run(self, args: dict[str, Any], is_checked: bool = False) -> dict[str, Any] | None:
        """None, with nothing done, unless every array can be used where it lies. Each microsecond here counts."""
        if self.misplaced and not is_checked:
            return None
        fields, outputs = self._fields.copy(), {}
        for name, at, alignment, is_output in self._given:
            array = args[name]
            try:
                fields[at] = address = _address_of(_first_byte(array))  # Three times as fast, where it applies.
            except (TypeError, ValueError):
                if is_output and not array.flags.writeable:
                    return None
                fields[at] = address = array.ctypes.data
            if address % alignment and array.size:
                return None
        for output, other, low, high in () if is_checked else self._pairs:
            if low < fields[other] - fields[output] < high:
                return None
        for name, at, scalar, own_type, largest in self._numbers:
            value = args[name]
            if type(value) is own_type or (type(value) is float and -largest < value < largest):
                fields[at] = value
            else:
                parts = library.fields_of(to_scalar(scalar, value))
                fields[at : at + len(parts)] = parts
        for name, at, new in self._new:
            outputs[name] = array = new()
            fields[at] = _address_of(_first_byte(array)) if array.flags.c_contiguous else array.ctypes.data
        memory = library.scratch(self._scratch_bytes)
        for offset in self._temporaries:
            fields.append(memory.address + offset)
        self._library.run(self._pack(*fields, memory.address, self._threads))
        return (
            outputs
            if len(outputs) == len(self._outputs)
            else {n: outputs[n] if n in outputs else args[n] for n in self._outputs}
        )
