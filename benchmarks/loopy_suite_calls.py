"""Records the kernel calls of loopy's own tests. `loopy_suite.py` loads this into their run, as a pytest plugin."""

import functools
import itertools
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import loopy as lp
import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools
import pytest
from loopy.target.c.c_execution import CCompiler, CExecutor
from loopy.target.execution import ExecutorBase
from loopy.target.pyopencl_execution import PyOpenCLExecutor
from pyopencl.compyte.dtypes import TYPE_REGISTRY

CALLS_VARIABLE = "LOOPY_SUITE_CALLS"
TEST_SECONDS = 300
EXECUTORS_OWN = ("allocator", "wait_for", "out_host")
FILLS = (0xFF, 0x55)
"""A call runs twice, with one of these in each byte of new memory. What the runs disagree on, loopy leaves open."""


@dataclass
class Memory:
    """An array with its strides, and with the gaps between its elements."""

    data: np.ndarray
    layout: dict[str, Any]

    @classmethod
    def of(cls, array: Any, queue: Any) -> "Memory":
        layout = {"shape": array.shape, "dtype": array.dtype, "strides": array.strides, "offset": 0}
        if array.size == 0:
            return cls(np.zeros(0, np.uint8), {**layout, "strides": None})
        if isinstance(array, cl.array.Array):
            cl.enqueue_copy(queue, data := np.empty(array.base_data.size, np.uint8), array.base_data)
            return cls(data, {**layout, "offset": array.offset})
        low, high = np.lib.array_utils.byte_bounds(array)
        memory = cls(np.zeros(high - low, np.uint8), {**layout, "offset": array.ctypes.data - low})
        np.ndarray(buffer=memory.data, **memory.layout)[...] = array
        return memory

    def fresh(self) -> np.ndarray:
        return np.ndarray(buffer=self.data.copy(), **self.layout)

    def restore(self, array: Any, queue: Any) -> None:
        if isinstance(array, cl.array.Array) and array.size:
            cl.enqueue_copy(queue, array.base_data, self.data)
        elif isinstance(array, np.ndarray) and array.flags.writeable:
            array[...] = self.fresh()


@dataclass
class Call:
    test: str
    kernel: lp.TranslationUnit
    stored: dict[str, Any]
    outputs: dict[str, np.ndarray]
    defined: dict[str, np.ndarray]
    """For each output, the elements to which loopy's run gives a value."""
    structs: dict[str, np.dtype]
    """The types that the tests had named to pyopencl."""

    def arguments(self) -> dict[str, Any]:
        """New NumPy copies of the arguments, as they were before the call."""
        fresh = functools.cache(lambda key: memories[key].fresh())  # An array that was passed twice stays one array.
        memories = {id(leaf): leaf for value in self.stored.values() for leaf in _leaves(value)}
        return {
            name: _mapped(value, lambda leaf: fresh(id(leaf)) if isinstance(leaf, Memory) else leaf)
            for name, value in self.stored.items()
        }


def load(path: Path) -> Call:
    """The file's neighbours are the other calls, and loopy's tests lie beside their folder."""
    tests = str(next(path.parent.parent.glob("loopy-*/test")))
    if tests not in sys.path:  # Kernels refer to callables that the tests define.
        sys.path.append(tests)
    call = cloudpickle.loads(path.read_bytes())
    for name, dtype in call.structs.items():
        if name not in TYPE_REGISTRY.name_to_dtype:
            TYPE_REGISTRY.get_or_register_dtype(name, dtype)
    return call


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)


def _leaves(value: Any) -> list[Any]:
    return list(getattr(value, "flat", value)) if _is_list_of_arrays(value) else [value]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with a `sep` axis is a list or an array of arrays."""
    if not _is_list_of_arrays(value):
        return change(value)
    changed = np.empty(getattr(value, "shape", len(value)), object)
    for index, leaf in zip(np.ndindex(changed.shape), _leaves(value), strict=True):
        changed[index] = change(leaf)
    return changed if isinstance(value, np.ndarray) else list(changed)


def _stored(value: Any, queue: Any) -> Any:
    if isinstance(value, cl.Image):
        shape = value.shape[::-1] + (value.format.channel_count,) * (value.format.channel_count > 1)
        pixels = np.empty(shape, f"f{value.format.dtype_size}")
        cl.enqueue_copy(queue, pixels, value, origin=(0,) * len(value.shape), region=value.shape)
        return Memory.of(pixels, queue)
    return Memory.of(value, queue) if isinstance(value, np.ndarray | cl.array.Array) else value


def _outputs(executor: ExecutorBase, returned: Any, queue: Any) -> dict[str, np.ndarray]:
    values = returned[1]
    if not isinstance(values, dict):
        knl = executor.separated_entry_knl
        names = [arg.name for arg in knl.args if arg.is_output and not getattr(arg, "_separation_info", None)]
        values = dict(zip(names, values, strict=True))
    return {name: Memory.of(value, queue).fresh() for name, value in values.items()}


def _filling(queue: Any, byte: int, own: Any) -> Callable[[int], Any]:
    """The test's `own` allocator serves only for shared virtual memory, since some tests count its calls."""
    allocator = own if isinstance(own, cl.tools.SVMAllocator) else cl.tools.ImmediateAllocator(queue)

    def allocate(size: int) -> Any:
        cl.enqueue_copy(queue, memory := allocator(max(size, 1)), np.full(max(size, 1), byte, np.uint8))
        return memory

    return allocate


def _filled(like: np.ndarray, byte: int) -> np.ndarray:
    memory = Memory.of(like, None)
    memory.data[:] = byte
    return memory.fresh()


def _agree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Atomic sums round differently from run to run."""
    if first.dtype.names:
        fields = [_agree(first[name], second[name]).reshape(*first.shape, -1).all(-1) for name in first.dtype.names]
        return np.logical_and.reduce(fields)
    return np.isclose(first, second, rtol=1e-3, atol=0, equal_nan=True) if first.dtype.kind in "fc" else first == second


_seen: dict[tuple[Any, ...], Any] = {}


def _recording(run: Callable[..., Any]) -> Callable[..., Any]:
    def call(executor: ExecutorBase, *positional: Any, **keywords: Any) -> Any:
        arguments = {name: value for name, value in keywords.items() if name not in EXECUTORS_OWN}
        key = (id(executor.t_unit), *((name, v if np.isscalar(v) else id(v)) for name, v in arguments.items()))
        if key in _seen:  # A timing loop repeats one call on the very same arrays.
            return run(executor, *positional, **keywords)
        _seen[key] = executor, arguments
        queue = positional[0] if isinstance(executor, PyOpenCLExecutor) else None
        leaves = {id(leaf): leaf for value in arguments.values() for leaf in _leaves(value)}
        before = {key: _stored(leaf, queue) for key, leaf in leaves.items()}

        def restore() -> None:
            for key, memory in before.items():
                if isinstance(memory, Memory):
                    memory.restore(leaves[key], queue)

        def outputs(**more: Any) -> dict[str, np.ndarray]:
            found = _outputs(executor, run(executor, *positional, **{**arguments, **more}), queue)
            restore()
            return found

        if queue is None:
            made = {name: value for name, value in outputs().items() if arguments.get(name) is None}
            runs = [outputs(**{name: _filled(like, byte) for name, like in made.items()}) for byte in FILLS]
        else:
            runs = [outputs(allocator=_filling(queue, byte, keywords.get("allocator"))) for byte in FILLS]
        recorded = Call(
            test=os.environ["PYTEST_CURRENT_TEST"].rpartition(" (")[0],
            kernel=executor.t_unit.with_entrypoints(executor.entrypoint),
            stored={name: _mapped(value, lambda leaf: before[id(leaf)]) for name, value in arguments.items()},
            outputs=runs[0],
            defined={name: _agree(value, runs[1][name]) for name, value in runs[0].items()},
            structs={name: dtype for name, dtype in TYPE_REGISTRY.name_to_dtype.items() if dtype.names},
        )
        _save(recorded)
        return run(executor, *positional, **keywords)

    return call


def _save(call: Call) -> None:
    file, _, test = os.environ["PYTEST_CURRENT_TEST"].partition("::")
    stem = f"{Path(file).stem.removeprefix('test_')}.{test.partition('[')[0].split()[0].removeprefix('test_')}"
    paths = (Path(os.environ[CALLS_VARIABLE], f"{stem}.{number}.call") for number in itertools.count())
    next(path for path in paths if not path.exists()).write_bytes(cloudpickle.dumps(call))


def _with_clang(build: Callable[..., Any]) -> Callable[..., Any]:
    """GCC takes over five minutes for each kernel of complex expressions that loopy's tests draw, even at -O0."""

    def by_clang(compiler: CCompiler, *positional: Any, **keywords: Any) -> Any:
        compiler.toolchain = replace(compiler.toolchain, cc="clang")
        return build(compiler, *positional, **keywords)

    return by_clang


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        os.setpgid(0, 0)
    for executor in (PyOpenCLExecutor, CExecutor):
        executor.__call__ = _recording(executor.__call__)
    if shutil.which("clang"):
        CCompiler.build = _with_clang(CCompiler.build)


@pytest.fixture(autouse=True)
def _within_time() -> Iterator[None]:
    """A test that hangs takes down the worker's whole process group, so that no compiler is left running."""
    (timer := threading.Timer(TEST_SECONDS, os.killpg, (os.getpid(), signal.SIGKILL))).start()
    yield
    timer.cancel()
    _seen.clear()
