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
from loopwright.backends.runtime import NUMPY_OFFSET, VIEW_ALIGNMENT, Buffer, Runtime
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.workers.cases import Case, by_member, compare, poison, same_bytes
from loopwright.search.workers.spilling import in_parts, joined, release

DEVICE_SERVICE = f"{__name__}.DeviceService"
GUARD_BYTES = 16 * VIEW_ALIGNMENT
SLOW_RUN = 0.5
"""Seconds. A run this long is its own warm-up."""

_MOVED = 1 << 20
"""Elements that go to the device, or come back, at a time."""
_KEPT_BYTES = 16 << 20

_SHORTEST_RUN = 1e-9  # An event clock may report 0.


class Code(NamedTuple):
    program: Program
    binary: bytes | None = None


class _GuardedArray:
    """An array on the device, with a zone of known bytes on either side."""

    def __init__(self, runtime: Runtime, dtype: np.dtype, size: int, fill: int, offset: int = 0) -> None:
        self._runtime, self.dtype, self.size = runtime, dtype, size
        self._guard = np.full(GUARD_BYTES, fill, np.uint8)
        self._start, nbytes = offset + GUARD_BYTES, size * dtype.itemsize
        self._whole = runtime.allocate(self._start + nbytes + GUARD_BYTES)
        self.buffer = runtime.view(self._whole, self._start, max(nbytes, 1))
        self._zones = {"before the start": offset, "past the end": self._start + nbytes}

    def write(self, flat: np.ndarray) -> None:
        for start in range(0, flat.size, _MOVED):
            self._runtime.write(self._whole, flat[start : start + _MOVED], self._start + start * flat.itemsize)
            release(flat)

    def fill(self, one: np.ndarray) -> None:
        block = np.repeat(one, min(self.size, _MOVED))
        for start in range(0, self.size, _MOVED):
            self._runtime.write(self._whole, block[: self.size - start], self._start + start * block.itemsize)

    def contents(self) -> Any:
        """A flat array, or as much of one as its slices. It is valid until the next run."""
        if isinstance(self.buffer, np.ndarray):
            return self.buffer[: self.size * self.dtype.itemsize].view(self.dtype)
        return _Window(self) if self.size > _MOVED else self.read(0, self.size)

    def read(self, start: int, stop: int) -> np.ndarray:
        host = np.empty(stop - start, self.dtype)
        if host.size:
            self._runtime.read(self._whole, host, self._start + start * host.itemsize)
        return host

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


class _Window:
    """Slices of an array on the device. They are mostly asked for in order, so it reads ahead."""

    def __init__(self, array: _GuardedArray) -> None:
        self._array, self.size = array, array.size
        self._start, self._held = 0, array.read(0, 0)

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(self.size)
        if start < self._start or stop > self._start + self._held.size:
            self._start, self._held = start, self._array.read(start, min(max(stop, start + _MOVED), self.size))
        return self._held[start - self._start : stop - self._start]


class _CaseMemory:
    """Device memory for the cases of one shape."""

    def __init__(self, runtime: Runtime, case: Case) -> None:
        self._runtime = runtime
        offset = NUMPY_OFFSET if runtime.device.target == "c" else 0
        # Around inputs lie NaNs, which spoil what is computed from a stray read. Around each output lies a finite
        # pattern of its own, which a stray copy or `+=` cannot leave as it was.
        self.arrays = {
            name: _GuardedArray(
                runtime, of.dtype, of.count, 0x30 + number % 12 if name in case.outputs else 0xFF, offset
            )
            for number, (name, of) in enumerate(case.layouts.items())
        }
        self._temporaries: dict[str, _GuardedArray] = {}
        """Of the code bound last. They start as NaNs."""

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in (self.arrays | self._temporaries).values())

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
            array.write(case.values[name]) if name in case.values else array.fill(poison(array.dtype, 1))

    def make_temporaries(self, codes: Sequence[Code], case: Case) -> None:
        """For any of `codes`. Where there is but one, each has just the size that it needs."""
        needed: dict[str, int] = {}
        for code in codes:
            for name, nbytes in temporary_bytes(code.program, case.sizes).items():
                needed[name] = max(nbytes, needed.get(name, 0))
        self._temporaries = {name: old for name, old in self._temporaries.items() if old.size == needed.get(name)}
        for name, nbytes in needed.items():
            if name not in self._temporaries:
                self._temporaries[name] = _GuardedArray(self._runtime, np.dtype(np.uint8), nbytes, 0xFF)
            self._temporaries[name].set_guards()
            self._temporaries[name].fill(np.full(1, 0xFF, np.uint8))

    def bind(self, code: Code, case: Case) -> Callable[[], float]:
        """A function that restores the in-place arguments, runs the code and returns its seconds."""
        values = {**case.sizes, **case.values, **{name: array.buffer for name, array in self.arrays.items()}}
        values = {argument.name: values[argument.name] for argument in code.program.arguments}
        values |= {each.name: self._temporaries[each.name].buffer for each in code.program.temporaries}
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
                found = {name: array.contents()} if checked else {}
                found = by_member({name: found[name][:]}) if checked and array.dtype.names else found
                for member in checked:
                    if fault := compare(member, found[member], case.expected[member], layouts[member], case.label):
                        return fault
            elif name in case.values and not same_bytes(array.contents(), case.values[name]):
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
        self._loaded: tuple[Case, Callable[[], float]] | None = None

    def keep(self, key: Hashable, case: Case) -> None:
        self._cases[key] = case

    def build(self, program: Program, sizes: dict[str, int]) -> bytes:
        return self._runtime.build(program, sizes)

    def run(self, code: Code, case: Case) -> Run:
        self.stage(code, case)
        self.run_once()
        return self.outcome()

    def check(self, code: Code, keys: Sequence[Hashable]) -> tuple[Measurement | None, Hashable]:
        """The first fault in these cases, if any, and its case."""
        for key in keys:
            self.load(code, key)
            self.run_once()
            if fault := self.fault():
                return fault, key
        return None, None

    # A measurement is several requests, so that only those which time need have the machine to themselves.

    def load(self, code: Code, key: Hashable) -> None:
        self.stage(code, self._cases[key])

    def stage(self, code: Code, case: Case) -> None:
        memory = self._prepared([code], case)
        self._loaded = case, memory.bind(code, case)

    def run_once(self) -> float:
        assert self._loaded is not None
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
        assert self._loaded is not None
        return self._memories[_shape_of(self._loaded[0])].fault(self._loaded[0])

    def outcome(self) -> Run:
        """Of the last run of what is loaded."""
        assert self._loaded is not None
        case, fault, outputs = self._loaded[0], self.fault(), {}
        for name in case.outputs:
            flat = self._memories[_shape_of(case)].arrays[name].contents()
            outputs[name] = joined(flat.size, in_parts(flat))
        return Run(outputs, fault)

    def race(self, codes: Sequence[Code], key: Hashable, seconds: float) -> list[tuple[float, ...]]:
        """Time `codes` in turn for about `seconds`, so that a drift in the machine's speed touches all alike."""
        case = self._cases[key]
        stage = self._prepared(codes, case)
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

    def _prepared(self, codes: Sequence[Code], case: Case) -> _CaseMemory:
        """Memory that holds `case`. Large arrays of other shapes make room for it."""
        self._loaded, shape = None, _shape_of(case)
        if shape not in self._memories:
            if sum(layout.count * layout.dtype.itemsize for layout in case.layouts.values()) > _KEPT_BYTES:
                self._memories = {key: each for key, each in self._memories.items() if each.nbytes <= _KEPT_BYTES}
            self._memories[shape] = _CaseMemory(self._runtime, case)
        memory = self._memories[shape]
        memory.load(case)
        memory.make_temporaries(codes, case)
        return memory


def _shape_of(case: Case) -> Hashable:
    return tuple(case.layouts.items())


def _is_enough(samples: list[float], spent: float, best: float, allowance: float) -> bool:
    if not samples:
        return False
    if spent > min(allowance, 0.3) or (min(samples) > 4 * best and spent > 0.005):
        return True
    if len(samples) >= 3 and min(samples) > 1.5 * best:
        return True
    return len(samples) >= 25 or (len(samples) >= 7 and spent > 0.05)
