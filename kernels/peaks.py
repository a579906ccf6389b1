"""What a device can do at best: its rate of multiply-adds, and its bandwidth, measured with generated kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import loopy as lp
import numpy as np
from numpy.typing import DTypeLike

from loopwright.backends.device import Device
from loopwright.backends.devices import open_runtime, resolve
from loopwright.backends.program import Program
from loopwright.backends.runtime import Runtime
from loopwright.common.errors import DeviceError, InputError
from loopwright.common.files import cache_dir, write_text
from loopwright.kernels.common import maths
from loopwright.kernels.planning.blocks import blocks_of, registers
from loopwright.transforms.schedule import Schedule

ROOFLINE_VERSION = 2

_SMALLEST_BYTES = 1 << 20
_STREAM_BYTES = 32 << 10
_RUN_SECONDS = 0.005
_PATIENCE_SECONDS = 0.15
_FRESH_SECONDS = 60.0


@dataclass(frozen=True)
class Roofline:
    flops: Mapping[str, float]
    """Peak operations a second by type, `float32` and `float64`. A multiply-add counts as two."""
    bandwidths: tuple[tuple[int, float], ...]
    """Bytes a second for working sets of ascending size in bytes. The last is far beyond the caches."""

    def bandwidth(self, nbytes: float = math.inf) -> float:
        """The best rate seen for a working set about as large as `nbytes`, or larger. By default, main memory's."""
        rung = max((size for size, _ in self.bandwidths if size <= nbytes), default=0)
        return max(rate for size, rate in self.bandwidths if size >= rung)

    def limit(self, flops: int, nbytes: int, dtype: DTypeLike = "float32") -> tuple[float, str]:
        """The least seconds for this work in arithmetic of `dtype`, and what sets it: "arithmetic" or "memory"."""
        peak = self.flops.get("float64" if np.dtype(dtype) in (np.float64, np.complex128) else "float32")
        return max((flops / peak if peak else 0.0, "arithmetic"), (nbytes / self.bandwidth(nbytes), "memory"))


def roofline(device: object = None, *, again: bool = False) -> Roofline:
    """The roofline of a device. It takes a few seconds to measure, once, and is then read from the user's cache.

    `again` measures anew and keeps the higher of each figure, since a busy machine can only have lowered them.
    """
    described = resolve(device)
    if described.kind == "simulator":
        raise DeviceError(f"{described.name} is a simulator, so it has no speed to measure")
    known = stored(described)
    if known and not again:
        return known
    found = _measure(open_runtime(described))
    if known:
        earlier = dict(known.bandwidths)
        found = Roofline(
            {dtype: max(rate, known.flops.get(dtype, 0)) for dtype, rate in found.flops.items()},
            tuple((size, max(rate, earlier.get(size, 0))) for size, rate in found.bandwidths),
        )
    _unsaved[described] = found
    with contextlib.suppress(InputError):
        write_text(_path(described), json.dumps({"version": ROOFLINE_VERSION, **dataclasses.asdict(found)}))
        del _unsaved[described]
    return found


_unsaved: dict[Device, Roofline] = {}
"""Where the cache cannot be written, a process still measures only once."""


def measured_again(device: Device) -> Roofline:
    """For a kernel that beat the roofline. Those that are reported together share one new measurement."""
    if time.monotonic() - _measured_again_at.get(device, -math.inf) < _FRESH_SECONDS:
        return roofline(device)
    found = roofline(device, again=True)
    _measured_again_at[device] = time.monotonic()
    return found


_measured_again_at: dict[Device, float] = {}


def stored(device: Device) -> Roofline | None:
    """What was measured before, unless the file is missing, damaged or of another version. Opens no device."""
    path = _path(device)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # JSON of any shape.
        data = json.loads(path.read_bytes())
        flops = {str(dtype): float(rate) for dtype, rate in data["flops"].items()}
        bandwidths = tuple((int(size), float(rate)) for size, rate in data["bandwidths"])
        rates = [flops["float32"], *flops.values(), *dict(bandwidths).values()]
        if data["version"] == ROOFLINE_VERSION and bandwidths and all(0 < rate < math.inf for rate in rates):
            return _unsaved.get(device) or Roofline(flops, bandwidths)
    return _unsaved.get(device)


def _path(device: Device) -> Path:
    identity = (device.target, device.name, device.vendor, device.driver, device.compute_units)
    return cache_dir() / "rooflines" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.json"


def _measure(runtime: Runtime) -> Roofline:
    dtypes = ["float32", "float64"] if runtime.device.has_double else ["float32"]
    return Roofline({dtype: _peak(runtime, dtype) for dtype in dtypes}, _bandwidths(runtime))


def _fastest(run: Callable[[], float], patience: float) -> float:
    times, start = [run(), run(), run()], time.perf_counter()
    while time.perf_counter() - start < patience and len(times) < 100:
        times.append(run())
    return max(min(times), 1e-9)


def multiply_adds(device: Device, dtype: str) -> tuple[Schedule, int]:
    """Chains of `depth` multiply-adds, with enough of them side by side to hide their latency, and their number."""
    is_cpu = device.kind == "cpu"
    lanes = device.vector_width(dtype) if is_cpu else min(256, device.max_group_size)
    chains, groups = registers(device) // 2 + 4 if is_cpu else 8, 16 * device.compute_units
    statements = """
        for group, chain, lane
            <> value = x[group, chain, lane]  {id=start}
            for turn
                value = value * factor + factor  {id=step, dep=start}
            end
            out[group, chain, lane] = value  {dep=step}
        end
    """
    loops = {"group": groups, "chain": chains, "lane": lanes}
    shapes = {"x": tuple(loops.values()), "factor": None, "out": tuple(loops.values())}
    knl = lp.add_dtypes(maths("chains", {**loops, "turn": "depth"}, statements, shapes, dtype), {"depth": np.int32})
    s = Schedule(knl, device=device).tag(group="g.0", chain="ilp", lane="vec" if is_cpu else "l.0")
    return s if is_cpu else s.tag(turn="unr_hint.16"), math.prod(loops.values())


def _peak(runtime: Runtime, dtype: str) -> float:
    schedule, count = multiply_adds(runtime.device, dtype)
    program, start = schedule.program(), np.ones(count, dtype)
    values = {"x": runtime.allocate(start.nbytes), "out": runtime.allocate(start.nbytes), "factor": 0.5}
    runtime.write(values["x"], start)
    depth = 256
    while (seconds := _fastest(runtime.bind(program, values | {"depth": depth}), 0)) < _RUN_SECONDS and depth < 1 << 24:
        depth *= 4
    seconds = min(seconds, _fastest(runtime.bind(program, values | {"depth": depth}), _PATIENCE_SECONDS))
    return 2 * count * depth / seconds


def streaming(device: Device, is_read_only: bool) -> Schedule:
    """A pass over rows of `x` and `y`, which adds them into `out`, or only sums their products."""
    is_cpu, row = device.kind == "cpu", _STREAM_BYTES // 4
    lanes = device.vector_width("float32")
    items = 1 if is_cpu else min(256, device.max_group_size)
    loops: dict[str, int | str] = {"i": "rows", "step": blocks_of(row, lanes * items), "item": items, "lane": lanes}
    shape = tuple(loops.values())
    statement = "out[i,step,item,lane] = x[i,step,item,lane] + y[i,step,item,lane]"
    if is_read_only:
        statement = "out[i,item,lane] = sum(step, x[i,step,item,lane] * y[i,step,item,lane])"
    shapes = {"x": shape, "y": shape, "out": (shape[0], *shape[2:]) if is_read_only else shape}
    s = Schedule(maths("stream", loops, statement, shapes, "float32"), device=device).vectorize("lane")
    return s.split("i", 4, outer="g.0", inner="ilp") if is_cpu else s.tag(i="g.0", item="l.0", step="unr")


def passes(runtime: Runtime, largest: int) -> dict[str, Callable[[int], tuple[Callable[[], float], int]]]:
    """Ways to stream through memory, by name. Each takes a working set of at most `largest` bytes, and gives a timed
    run with the bytes that it names."""
    buffers = {name: runtime.allocate(largest // 2) for name in ("x", "y", "out")}
    filled = np.ones(largest // 8, np.float32)
    for buffer in buffers.values():
        runtime.write(buffer, filled)

    def bound(program: Program, arrays: int, size: int) -> tuple[Callable[[], float], int]:
        rows = max(1, size // (arrays * _STREAM_BYTES))
        return runtime.bind(program, buffers | {"rows": rows}), arrays * rows * _STREAM_BYTES

    adding = streaming(runtime.device, False)
    ways = {"read": (streaming(runtime.device, True), 2), "add": (adding, 3)}
    if runtime.device.kind == "cpu":
        ways["add past the caches"] = adding.bypass_cache("out"), 3
    return {name: functools.partial(bound, s.program(), arrays) for name, (s, arrays) in ways.items()}


def _bandwidths(runtime: Runtime) -> tuple[tuple[int, float], ...]:
    device = runtime.device
    largest = min(max(6 * device.cache_bytes, 192 << 20), 2 << 30, device.max_array_bytes, device.global_bytes // 4)
    ways = passes(runtime, largest).values()

    def rate(size: int) -> float:
        runs = (way(size) for way in ways)
        return max(nbytes / _fastest(run, _PATIENCE_SECONDS * size / largest) for run, nbytes in runs)

    sizes = [largest >> halvings for halvings in range(16, -1, -1) if largest >> halvings >= _SMALLEST_BYTES]
    return tuple((size, rate(size)) for size in sizes)
