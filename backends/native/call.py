"""Calls on the native device: one packed struct, and one call of the library. Exported modules carry a copy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.backends.arguments import temporary_bytes, to_scalar, zero_of
from loopwright.backends.caller import Choose, HostCaller, Launcher, Values
from loopwright.backends.cpu import thread_count
from loopwright.backends.native.library import Library, fields_of, offsets, packer, scratch
from loopwright.backends.program import Array, Program
from loopwright.backends.sizes import Sizes


class NativeCaller(HostCaller):
    """`threads` is 0 for OpenMP's default."""

    def __init__(
        self, interface: Program, defaults: Sizes, choose: Choose, load: Callable[[Program], Library], threads: int = 0
    ) -> None:
        super().__init__(interface, defaults, choose)
        self._load, self._threads = load, threads

    def launcher(self, program: Program, sizes: Sizes) -> Launcher:
        library, threads = self._load(program), thread_count(self._threads)
        run, pack = library.run, packer(program).pack
        temporaries, scratch_bytes = offsets(temporary_bytes(program, sizes), threads * library.scratch_bytes)
        blank: list[Any] = []
        arrays, numbers = [], []
        for argument in program.arguments:
            if isinstance(argument, Array):
                arrays.append((argument.name, len(blank)))
                blank.append(0)
            elif argument.is_size:
                blank.append(sizes[argument.name])
            else:
                dtype = np.dtype(argument.dtype)  # Values that need no check are packed as they are.
                largest = float(np.finfo(dtype).max) if dtype in (np.float32, np.float64) else 0.0
                numbers.append(
                    (argument.name, argument, len(blank), None if dtype.kind in "cV" else dtype.type, largest)
                )
                blank += fields_of(zero_of(argument))

        def launch(values: Values, addresses: dict[str, int]) -> None:
            fields = blank.copy()
            for name, at in arrays:
                fields[at] = addresses[name]
            for name, scalar, at, own_type, largest in numbers:
                value = values[name]
                if (type(value) is float and -largest < value < largest) or type(value) is own_type:
                    fields[at] = value
                else:
                    parts = fields_of(to_scalar(scalar, value))
                    fields[at : at + len(parts)] = parts
            memory = scratch(scratch_bytes)
            for offset in temporaries:
                fields.append(memory.address + offset)
            fields += memory.address, threads
            run(pack(*fields))

        return launch
