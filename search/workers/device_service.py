"""The device worker's service: run Programs between guard zones, check what they did, and time them.

Nothing here imports loopy, so that a worker lost to a crash is quickly replaced.
"""

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright.backends.arguments import temporary_bytes
from loopwright.backends.device import Device
from loopwright.backends.devices import open_runtime
from loopwright.backends.limits import bytes_to_evict
from loopwright.backends.program import Program
from loopwright.backends.runtime import VIEW_ALIGNMENT, Buffer, Runtime
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.workers.cases import Case, Layout, by_member, compare, poison, same_bytes

DEVICE_SERVICE = f"{__name__}.DeviceService"
GUARD_BYTES = 16 * VIEW_ALIGNMENT
SLOW_RUN = 0.5
"""Seconds. A run this long is its own warm-up."""

_NUMPY_OFFSET = 16
"""Bytes into a cache line at which NumPy's large arrays start. The native device is called on those, so it is timed
there: some candidates that win on aligned arrays take twice as long."""

_SHORTEST_RUN = 1e-9  # An event clock may report 0.


class Code(NamedTuple):
    program: Program
    binary: bytes | None = None


class _GuardedArray:
    """An array on the device, with a zone of known bytes on either side."""

    def __init__(self, runtime: Runtime, layout: Layout, fill: int, offset: int = 0) -> None:
        self._runtime = runtime
        self._host = np.empty(layout.count, layout.dtype)
        self._guard = np.full(GUARD_BYTES, fill, np.uint8)
        self._start = offset + GUARD_BYTES
        self._whole = runtime.allocate(self._start + self._host.nbytes + GUARD_BYTES)
        self.buffer = runtime.view(self._whole, self._start, max(self._host.nbytes, 1))
        self._zones = {"before the start": offset, "past the end": self._start + self._host.nbytes}

    def write(self, flat: np.ndarray) -> None:
        if flat.size:
            self._runtime.write(self._whole, flat, self._start)

    def read(self) -> np.ndarray:
        """The contents, valid until the next `read`."""
        if self._host.size:
            self._runtime.read(self._whole, self._host, self._start)
        return self._host

    def set_guards(self) -> None:
        for offset in self._zones.values():
            self._runtime.write(self._whole, self._guard, offset)

    def broken_guard(self) -> str:
        found = np.empty_like(self._guard)
        for side, offset in self._zones.items():
            self._runtime.read(self._whole, found, offset)
            if not same_bytes(found, self._guard):
                return side
        return ""


class _CaseMemory:
    """Device memory for the cases of one shape."""

    def __init__(self, runtime: Runtime, case: Case) -> None:
        self._runtime = runtime
        offset = _NUMPY_OFFSET if runtime.device.target == "c" else 0
        # Around inputs lie NaNs, which spoil what is computed from a stray read. Around each output lies a finite
        # pattern of its own, which a stray copy or `+=` cannot leave as it was.
        self.arrays = {
            name: _GuardedArray(runtime, layout, 0x30 + number % 12 if name in case.outputs else 0xFF, offset)
            for number, (name, layout) in enumerate(case.layouts.items())
        }
        self._temporaries: dict[str, _GuardedArray] = {}
        """Of the code bound last. They start as NaNs."""
        self._poison = {
            name: poison(layout.dtype, layout.count) for name, layout in case.layouts.items() if name not in case.values
        }

    @property
    def _filler_bytes(self) -> int:
        return bytes_to_evict(self._runtime.device)

    @functools.cached_property
    def _cache_fillers(self) -> tuple[Buffer, Buffer]:
        """Copying one to the other pushes all else out of the cache."""
        target, source = (self._runtime.allocate(self._filler_bytes) for _ in range(2))
        self._runtime.write(source, np.ones(self._filler_bytes, np.uint8))  # Untouched pages would all be one page.
        return target, source

    def load(self, case: Case) -> None:
        for name, array in self.arrays.items():
            array.set_guards()
            array.write(case.values[name] if name in case.values else self._poison[name])

    def bind(self, code: Code, case: Case) -> Callable[[], float]:
        """A function that restores the in-place arguments, runs the code and returns its seconds."""
        values = {**case.sizes, **case.values, **{name: array.buffer for name, array in self.arrays.items()}}
        values = {argument.name: values[argument.name] for argument in code.program.arguments}
        self._temporaries = {}
        for name, nbytes in temporary_bytes(code.program, case.sizes).items():
            self._temporaries[name] = array = _GuardedArray(
                self._runtime, Layout(np.dtype("u1"), (nbytes,), (1,)), 0xFF
            )
            array.set_guards()
            array.write(np.full(nbytes, 0xFF, np.uint8))
            values[name] = array.buffer
        launch = self._runtime.bind(code.program, values, code.binary)
        in_place = [name for name in case.outputs if name in case.values]

        def run() -> float:
            for name in in_place:
                self.arrays[name].write(case.values[name])
            if case.cold_cache:
                self._runtime.copy(*self._cache_fillers, self._filler_bytes)
            return max(launch(), _SHORTEST_RUN)

        return run

    def fault(self, case: Case) -> Measurement | None:
        """What the last run did wrong, if anything."""
        for name, array in (self.arrays | self._temporaries).items():
            if side := array.broken_guard():
                return Measurement("wrong", f"it wrote {side} of {name}{case.label}", cause=Cause.OVERRUN)
        for name, array in self.arrays.items():
            if name in case.outputs:
                layouts = {name + path: layout for path, layout in case.layouts[name].by_member().items()}
                checked = [member for member in layouts if member in case.expected]
                found = by_member({name: array.read()}) if checked else {}
                for member in checked:
                    if fault := compare(member, found[member], case.expected[member], layouts[member], case.label):
                        return fault
            elif name in case.values and not same_bytes(array.read(), case.values[name]):
                return Measurement("wrong", f"it changed its input {name}{case.label}", cause=Cause.CHANGED_INPUT)
        return None


class Run(NamedTuple):
    outputs: dict[str, np.ndarray]
    fault: Measurement | None


class DeviceService:
    def __init__(self, device: Device) -> None:
        self._runtime = open_runtime(device)
        self._cases: dict[Hashable, Case] = {}
        self._memories: dict[Any, _CaseMemory] = {}
        self._loaded: tuple[Case, Callable[[], float]]

    def keep(self, key: Hashable, case: Case) -> None:
        self._cases[key] = case

    def build(self, program: Program, sizes: dict[str, int]) -> bytes:
        return self._runtime.build(program, sizes)

    def run(self, code: Code, case: Case) -> Run:
        self.stage(code, case)
        self.run_once()
        return self.outcome()

    def check(self, code: Code, keys: Sequence[Hashable]) -> Measurement | None:
        """The first fault in these cases, if any."""
        for key in keys:
            self.load(code, key)
            self.run_once()
            if fault := self.fault():
                return fault
        return None

    # A measurement is several requests, so that only those which time need have the machine to themselves.

    def load(self, code: Code, key: Hashable) -> None:
        self.stage(code, self._cases[key])

    def stage(self, code: Code, case: Case) -> None:
        memory = self._memory(case)
        memory.load(case)
        self._loaded = case, memory.bind(code, case)

    def run_once(self) -> float:
        return self._loaded[1]()

    def repeat(self, best: float, allowance: float) -> tuple[float, ...]:
        """Time what is loaded. Repeats stop early if it is far behind `best`."""
        began = time.monotonic()
        samples: list[float] = []
        while not _is_enough(samples, time.monotonic() - began, best, allowance):
            samples.append(self.run_once())
        return tuple(samples)

    def fault(self) -> Measurement | None:
        """What the last run of what is loaded did wrong, if anything."""
        return self._memory(self._loaded[0]).fault(self._loaded[0])

    def outcome(self) -> Run:
        """Of the last run of what is loaded."""
        case, fault = self._loaded[0], self.fault()
        return Run({name: self._memory(case).arrays[name].read() for name in case.outputs}, fault)

    def race(self, codes: Sequence[Code], key: Hashable, seconds: float) -> list[tuple[float, ...]]:
        """Time `codes` in turn for about `seconds`, so that a drift in the machine's speed touches all alike."""
        case = self._cases[key]
        stage = self._memory(case)
        stage.load(case)
        runs = [stage.bind(code, case) for code in codes]
        began = time.monotonic()
        samples: list[list[float]] = [[] for _ in runs]
        for turn in range(100):
            for place in range(len(runs)):
                number = (place + turn) % len(runs)
                first = runs[number]()  # Warms the caches after a rival's run.
                samples[number].append(first if first > SLOW_RUN / 5 else runs[number]())
            if (time.monotonic() - began) * (turn + 2) / (turn + 1) > seconds:
                break
        return [tuple(times) for times in samples]

    def _memory(self, case: Case) -> _CaseMemory:
        shape = tuple(case.layouts.items())
        if shape not in self._memories:
            self._memories[shape] = _CaseMemory(self._runtime, case)
        return self._memories[shape]


def _is_enough(samples: list[float], spent: float, best: float, allowance: float) -> bool:
    if not samples:
        return False
    if spent > min(allowance, 0.3) or (min(samples) > 4 * best and spent > 0.005):
        return True
    if len(samples) >= 3 and min(samples) > 1.5 * best:
        return True
    return len(samples) >= 25 or (len(samples) >= 7 and spent > 0.05)
