"""What exported modules share: checking a call, inferring its sizes and choosing its variant."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loopwright.backends.selector import rank


class Limits(NamedTuple):
    is_gpu: bool
    units: int
    items: int
    shape: Sequence[int]
    local_bytes: int
    constant_bytes: int
    has_double: bool


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else reach + self.dtype.itemsize

    def view(self, memory: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, strides=self.strides if self.nbytes else None)


class Plan(NamedTuple):
    """All that follows from a call's shapes."""

    variant: int
    sizes: dict[str, int]
    layouts: dict[str, Layout]
    temporaries: dict[str, int]
    launches: list[tuple[dict[str, Any], list[int], dict[str, Any]]]
    """Each with its work-groups and the values of its host loops' counters."""
    is_narrow: bool


@functools.cache
def _compiled(formula: str) -> Any:
    return compile(formula.strip(), "<formula>", "eval")


def evaluate(formula: str, sizes: Mapping[str, int]) -> int:
    return int(eval(_compiled(formula), {"__builtins__": {}, "min": min, "max": max}, dict(sizes)))


def _solve(formula: str, value: int, sizes: dict[str, int]) -> bool:
    """If `formula` has one unknown size, and just one value of it gives `value`, add that to `sizes`."""
    unknown = {*_compiled(formula).co_names} - {"min", "max", *sizes}
    if len(unknown) != 1:
        return False
    (name,) = unknown
    if formula == name:
        sizes[name] = value
        return True

    def excess(guess: int) -> int:
        return evaluate(formula, {**sizes, name: guess}) - value

    low, high = 1, 1 << 62
    sign = 1 if excess(high) >= excess(low) else -1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sign * excess(middle) < 0 else (low, middle)
    if excess(low) == 0 and excess(low + 1) != 0:
        sizes[name] = low
    return name in sizes


def _walk(body: Sequence[dict[str, Any]], sizes: dict[str, int], counters: dict[str, int]) -> Iterator[Any]:
    env = {**sizes, **counters}
    for node in body:
        if "counter" in node:
            for value in range(evaluate(node["start"], env), evaluate(node["stop"], env)):
                yield from _walk(node["body"], sizes, {**counters, node["counter"]: value})
        elif min(groups := [evaluate(count, env) for count in node["groups"]]) >= 1:
            yield node, groups, {name: np.int32(value) for name, value in counters.items()}


def _scalar(name: str, dtype: str, value: Any) -> Any:
    kind = np.dtype(dtype).kind
    if np.ndim(value) or np.asarray(value).dtype.kind not in ("biufc" if kind == "c" else "biuf"):
        raise TypeError(f"{name!r} must be a number of type {dtype}")
    if kind in "iu" and not (np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)):
        raise ValueError(f"{name!r} must be a whole number of type {dtype}, not {value!r}")
    return np.dtype(dtype).type(value)


class Launcher:
    """A target supplies the methods that raise `NotImplementedError`."""

    def __init__(self, portfolio: dict[str, Any], selector: dict[str, Any], limits: Limits) -> None:
        self._portfolio, self._selector, self._limits = portfolio, selector, limits
        self._arguments = portfolio["arguments"]
        self._arrays = {name: entry for name, entry in self._arguments.items() if "shape" in entry}
        self._sizes = [name for name, entry in self._arguments.items() if entry.get("is_size")]
        self._outputs = [name for name, entry in self._arrays.items() if entry["is_output"]]
        self._needed = {name for name, e in self._arguments.items() if e.get("is_input", not e.get("is_size"))}
        self._plan = functools.lru_cache(maxsize=1024)(self._make_plan)
        self._lock = threading.Lock()

    def select(self, **sizes: int) -> int:
        """The number of the variant that runs at these sizes."""
        sizes, limits = {**self._portfolio["defaults"], **sizes}, self._limits
        if sizes.keys() != {*self._sizes}:
            raise TypeError(f"the sizes are {', '.join(self._sizes)}")
        for number in rank(self._selector, sizes, limits.units, evaluate):
            needs = self._portfolio["variants"][number]
            if (
                all(evaluate(condition, sizes) for condition in needs["conditions"])
                and needs["items"] <= limits.items
                and all(length <= limit for length, limit in zip(needs["shape"], limits.shape, strict=False))
                and needs["local_bytes"] <= limits.local_bytes
                and evaluate(needs["constant_bytes"], sizes) <= limits.constant_bytes
                and (limits.has_double or not needs["needs_double"])
                and (needs["suits_gpu"] or not limits.is_gpu)
            ):
                return number
        raise ValueError(f"no variant of {self._portfolio['name']} is valid at {sizes} within this device's limits")

    def __call__(self, /, **args: Any) -> dict[str, Any]:
        """NumPy in, NumPy out. Device arrays are used where they lie, and the call does not wait for them."""
        args = {name: value for name, value in args.items() if value is not None}
        if strays := args.keys() - self._arguments.keys():
            raise TypeError(f"there is no argument {min(strays)!r}. The arguments are {', '.join(self._arguments)}.")
        if missing := self._needed - args.keys():
            raise TypeError(f"the call does not give {', '.join(sorted(missing))}")
        values = {n: _scalar(n, self._arguments[n]["dtype"], v) for n, v in args.items() if n not in self._arrays}
        given = {name: self._layout_of(args[name]) for name in self._arrays if name in args}
        hosts = {name: self._host_array(name, args[name]) for name, layout in given.items() if layout is None}
        # Host arrays will be copied, so they have no strides to keep to.
        layouts = given | {name: Layout(host.shape, (), host.dtype.newbyteorder("=")) for name, host in hosts.items()}
        stated = tuple((name, int(values[name])) for name in self._sizes if name in values)
        plan = self._plan(tuple(layouts.items()), stated)
        values |= {name: _scalar(name, self._arguments[name]["dtype"], size) for name, size in plan.sizes.items()}
        resident = {name: args[name] for name in given if name not in hosts}

        with self._lock, self._entered():
            memories, results = {}, {}
            for name, layout in plan.layouts.items():
                if name in resident:
                    continue
                if name not in hosts and resident:
                    resident[name] = self._new_array(name, layout)
                    continue
                memories[name] = memory = np.zeros(layout.nbytes, np.uint8)
                if name in hosts:
                    layout.view(memory)[...] = hosts[name]
            downloads = [name for name in self._outputs if name in memories]
            self._run(plan, values, resident, memories, downloads)
        for name in self._outputs:
            results[name] = resident[name] if name in resident else plan.layouts[name].view(memories[name])
            if name in hosts:
                hosts[name][...], results[name] = results[name], args[name]
        return results

    def _host_array(self, name: str, value: Any) -> np.ndarray:
        if name in self._outputs and not (isinstance(value, np.ndarray) and value.flags.writeable):
            raise TypeError(f"{name!r} is written to, so it must be an array that can be")
        if np.ma.is_masked(value):
            raise ValueError(f"{name!r} has masked values, which a kernel cannot skip")
        dtype = np.dtype(self._arrays[name]["dtype"])
        is_untyped = isinstance(value, list | tuple) and np.can_cast(np.asarray(value).dtype, dtype, "same_kind")
        return np.asarray(value, dtype if is_untyped else None)

    def _make_plan(self, arrays: tuple[tuple[str, Layout], ...], stated: tuple[tuple[str, int], ...]) -> Plan:
        given = dict(arrays)
        lengths: list[tuple[str, int]] = []
        steps: list[tuple[str, int]] = []
        for name, (shape, strides, dtype) in given.items():
            entry = self._arrays[name]
            if dtype != np.dtype(entry["dtype"]):
                raise TypeError(f"{name!r} has dtype {dtype}, and must have {entry['dtype']}")
            if len(shape) != len(entry["shape"]):
                raise ValueError(f"{name!r} has shape {shape}, and must have ({', '.join(entry['shape'])})")
            order = "F" if entry["strides"][:1] == ["1"] else "C"
            strides = strides or dense_strides(shape, dtype.itemsize, order)
            lengths += zip(entry["shape"], shape, strict=True)
            steps += zip(entry["strides"], (stride // dtype.itemsize for stride in strides), strict=True)
        sizes, facts = dict(stated), [*lengths, *steps, *self._portfolio["defaults"].items()]
        while any(_solve(formula, value, sizes) for formula, value in facts):
            pass
        if unknown := [name for name in self._sizes if name not in sizes]:
            raise ValueError(f"size {unknown[0]!r} cannot be inferred from the arrays. Pass {unknown[0]}=... as well.")

        layouts = {}
        for name, entry in self._arrays.items():
            dtype, shape = np.dtype(entry["dtype"]), tuple(max(0, evaluate(n, sizes)) for n in entry["shape"])
            strides = tuple(dtype.itemsize * evaluate(stride, sizes) for stride in entry["strides"])
            layouts[name] = Layout(shape, strides, dtype)
            if name in given and given[name].shape != shape:
                raise ValueError(f"{name!r} has shape {given[name].shape}, and must have {shape} at {sizes}")
            pairs = zip(shape, strides, given[name].strides if name in given else (), strict=False)
            if 0 not in shape and any(length > 1 and needed != found for length, needed, found in pairs):
                raise ValueError(f"{name!r} has strides {given[name].strides}, and must have {strides}. Copy it.")
        number = self.select(**sizes)
        variant = self._portfolio["variants"][number]
        temporaries = {name: evaluate(formula, sizes) for name, formula in variant["temporaries"].items()}
        launches = list(_walk(variant["launches"], sizes, {}))
        return Plan(number, sizes, layouts, temporaries, launches, bool(evaluate(variant["is_narrow"], sizes)))

    def _layout_of(self, value: Any) -> Layout | None:
        """None unless `value` is a device array."""
        raise NotImplementedError

    def _entered(self) -> Any:
        raise NotImplementedError

    def _new_array(self, name: str, layout: Layout) -> Any:
        raise NotImplementedError

    def _run(
        self, plan: Plan, values: dict[str, Any], resident: dict[str, Any], memories: Any, downloads: list[str]
    ) -> None:
        """Upload `memories`, launch, and bring back those named in `downloads`."""
        raise NotImplementedError


def dense_strides(shape: Sequence[int], itemsize: int, order: str = "C") -> tuple[int, ...]:
    outer = [shape[axis + 1 :] if order == "C" else shape[:axis] for axis in range(len(shape))]
    return tuple(itemsize * int(np.prod(lengths, dtype=np.int64)) for lengths in outer)
