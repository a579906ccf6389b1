"""Arrays where a device wants them, and calls on those that wait for their work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from loopwright.backends.devices import open_runtime


class Place:
    """The native device gets ordinary NumPy arrays, as its peers do. An OpenCL device gets arrays of its own."""

    def __init__(self, device: str | None) -> None:
        runtime: Any = open_runtime(device)
        self.device, self.queue = runtime.device, getattr(runtime, "queue", None)
        self.spec = self.queue or self.device
        """What to pass as `device=`."""

    def __str__(self) -> str:
        return f"{self.device.name}, {self.device.compute_units} units, {self.device.driver}"

    def put(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Copies of the arrays among `values`, and the numbers as they are."""
        return {name: self._copy(value) if isinstance(value, np.ndarray) else value for name, value in values.items()}

    def _copy(self, array: np.ndarray) -> Any:
        if self.queue is None:
            return array.copy()
        import pyopencl.array

        return pyopencl.array.to_device(self.queue, array)

    def get(self, array: Any) -> np.ndarray:
        return array if self.queue is None else array.get()

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[[], Any]:
        if (queue := self.queue) is None:
            return lambda: function(**arguments)
        return lambda: (function(**arguments), queue.finish())

    def checked(
        self, function: Callable[..., Any], inputs: Mapping[str, Any], expected: Mapping[str, np.ndarray], dtype: Any
    ) -> tuple[Callable[[], Any], dict[str, np.ndarray]]:
        """A call that is given its outputs, and what its first run wrote over the NaNs in them."""
        arguments = self.put(
            {name: np.full(exact.shape, np.nan, dtype) for name, exact in expected.items()} | {**inputs}
        )
        call = self.call(function, arguments)
        call()
        return call, {name: self.get(arguments[name]) for name in expected}
