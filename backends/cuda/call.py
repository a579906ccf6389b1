"""Calls on PyTorch's or CuPy's arrays: no copy and no wait, on the caller's current stream."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopwright.backends import numpy_arrays
from loopwright.backends.arguments import ArrayLayout, shape_call, share_elements, temporary_bytes, to_scalar
from loopwright.backends.cuda import driver, nvrtc
from loopwright.backends.cuda.arrays import Library, library_of
from loopwright.backends.cuda.launches import Launches
from loopwright.backends.program import WIDEST_ACCESS, Program, Scalar
from loopwright.backends.sizes import Sizes
from loopwright.common.errors import InputError

MAX_PLANS = 64

# Never unloaded: a launch may still be queued, or be part of a graph that the caller has captured.
_module = functools.cache(driver.Module)


class DeviceCall:
    """`Compiled`'s work when an argument is an array of `library`."""

    def __init__(self, program: Program, library: Library, defaults: Sizes) -> None:
        if program.target != "cuda":
            raise InputError(
                f"{program.name} was generated for {program.target}, and cannot take {library.name}'s arrays on a GPU. "
                "Compile or tune it with device='cuda:0'."
            )
        self._program, self._library, self._defaults = program, library, defaults
        self._arrays = {array.name: array for array in program.arrays}
        self._sizes = {arg.name: arg for arg in program.arguments if isinstance(arg, Scalar) and arg.is_size}
        self._plans: dict[tuple[Any, ...], _Prepared] = {}
        self._lock = threading.Lock()

    def repeat(self, args: dict[str, Any]) -> dict[str, Any] | None:
        """Run a call like an earlier one that had only device arrays. Else do nothing, and give None."""
        prepared = self._plans.get(self._key(args))
        return None if prepared is None or prepared.hosts else prepared.run(args)

    def __call__(self, args: dict[str, Any]) -> dict[str, Any]:
        given = dict(args)
        for name, value in args.items():
            if name in self._arrays and (library := library_of(value)) is not self._library:
                if library is not None:
                    raise InputError(f"{name!r} is {library.name}'s and others are {self._library.name}'s. Use one.")
                given[name] = numpy_arrays.as_host_array(self._arrays[name], value)
        hosts = {name: value for name, value in given.items() if isinstance(value, np.ndarray) and name in self._arrays}
        numpy_arrays.check_outputs_apart(self._program, hosts)
        key = self._key(given)
        with self._lock:
            prepared = self._plans.get(key) or _Prepared(self._program, self._library, given, self._defaults)
            if key not in self._plans and len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = prepared
        return prepared.run(given)

    def _key(self, args: Mapping[str, Any]) -> tuple[Any, ...]:
        array_type, signature = self._library.array_type, self._library.signature
        key: list[Any] = [*args]
        for name, value in args.items():
            if name not in self._arrays:
                key.append(to_scalar(self._sizes[name], value) if name in self._sizes and value is not None else None)
            elif isinstance(value, array_type):
                key.append(signature(value))
            else:
                key.append((value.shape, value.dtype) if isinstance(value, np.ndarray) else None)
        return tuple(key)


class _Prepared:
    """A call with given shapes and strides, checked and ready to repeat."""

    def __init__(self, program: Program, library: Library, args: Mapping[str, Any], defaults: Sizes) -> None:
        self._program, self._library = program, library
        passed = [array for array in program.arrays if array.name in args]
        self.hosts = [array.name for array in passed if isinstance(args[array.name], np.ndarray)]
        self._outputs = [array.name for array in program.arrays if array.is_output]
        given = {
            a.name: library.describe(a.name, args[a.name], a.is_output) for a in passed if a.name not in self.hosts
        }
        ordinals = {name: library.signature(args[name])[0] for name in given}
        if len(set(ordinals.values())) > 1:
            places = ", ".join(f"{name!r} on cuda:{ordinal}" for name, ordinal in ordinals.items())
            raise InputError(f"the arrays are on different GPUs: {places}. Move them to one.")
        self._ordinal = ordinal = min(ordinals.values())
        self._device, self._context = driver.discover()[ordinal], driver.primary_context(ordinal)
        self._context_id, self._current = int(self._context), driver.api().cuCtxGetCurrent
        self._given = {name: described.layout for name, described in given.items()}
        self._sizes, layouts = shape_call(program, self._device, {**args, **self._given}, defaults)
        self._is_planned = self._sizes.items() <= defaults.items()
        for name, nbytes in temporary_bytes(program, self._sizes).items():
            layouts[name] = ArrayLayout((nbytes,), (1,), np.dtype(np.uint8))
        for name, layout in self._given.items():
            if name in self._outputs and layout.folds:
                raise InputError(f"{name!r} is written to, but its strides put several elements in one place.")

        self._launches = Launches(program, self._sizes)
        self._allocate = {name: library.allocator(layout, ordinal) for name, layout in layouts.items()}
        self._new = [name for name in layouts if name not in args]
        self._misplaced = frozenset(
            self.hosts
            + [name for name, (layout, is_lazy) in given.items() if is_lazy or not layouts[name].matches(layout)]
        )
        # Where a sum is empty or a launch is skipped, the kernel may leave outputs unwritten.
        self._clears = not self._launches.steps or any(not layouts[array.name].nbytes for array in program.arrays)
        self._units = {name: layouts[name].dtype.itemsize // (1 + (layouts[name].dtype.kind == "c")) for name in given}
        # Each output that was passed in, paired with every other array: the distances at which they may collide.
        reaches = {name: layout.reach for name, layout in self._given.items() if 0 not in layout.shape}
        self._pairs = [
            (output, other, reaches[output][0] - reaches[other][1], reaches[output][1] - reaches[other][0])
            for output in reaches
            for other in reaches
            if output in self._outputs and other != output
        ]
        self._variants: dict[tuple[int, ...], driver.Kernels] = {}
        self._lock = threading.Lock()

    def run(self, args: dict[str, Any]) -> dict[str, Any]:
        status, current = self._current()
        if status:
            raise driver.failure("cuCtxGetCurrent", status)
        if int(current) == self._context_id:
            return self._run(args)
        with driver.entered(self._context):
            return self._run(args)

    def _run(self, args: dict[str, Any]) -> dict[str, Any]:
        library, arrays = self._library, args.copy()
        address = library.address
        addresses = {name: address(args[name]) for name in self._given}
        to_copy = self._to_copy(addresses)
        for name in to_copy:
            arrays[name] = array = self._allocate[name]()
            addresses[name] = address(array)
            library.assign(array, args[name])
        # Temporaries come from the library's allocator too, which keeps them for as long as the stream needs them.
        for name in self._new:
            arrays[name] = array = self._allocate[name]()
            addresses[name] = address(array)
            if self._clears:
                library.assign(array, 0)

        ordered = [addresses[name] for name in self._launches.arrays]
        variant = tuple([at % WIDEST_ACCESS for at in ordered])
        stream = library.stream(self._ordinal) or driver.LEGACY_STREAM
        with self._lock:
            kernels = self._variants.get(variant) or self._build(variant, addresses)
            self._launches.set_arguments(ordered, args)
            kernels.enqueue(stream)

        for name in to_copy:
            if name in self._outputs:
                library.assign(args[name], arrays[name])
        return {name: args[name] if name in args else arrays[name] for name in self._outputs}

    def _to_copy(self, addresses: dict[str, int]) -> frozenset[str]:
        """The arrays that the kernel cannot use where they lie."""
        names = self._misplaced
        for name, unit in self._units.items():
            if addresses[name] % unit:
                names |= {name}
        for output, other, low, high in self._pairs:
            if low < addresses[other] - addresses[output] < high and share_elements(
                addresses[output], self._given[output], addresses[other], self._given[other]
            ):
                if other in self._outputs:
                    raise InputError(f"outputs {output!r} and {other!r} overlap in memory. Give each its own array.")
                names |= {other}
        return names

    def _build(self, variant: tuple[int, ...], addresses: Mapping[str, int]) -> driver.Kernels:
        cubin = nvrtc.build(self._program, self._device, self._sizes, addresses, is_fixed=self._is_planned).cubin
        self._variants[variant] = driver.Kernels(_module(self._context, cubin), self._launches)
        return self._variants[variant]
