"""Calls on arrays that are on a GPU: no copy and no wait, on the caller's stream. Exported modules carry a copy."""

import threading
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from loopwright.backends.arguments import temporary_bytes
from loopwright.backends.caller import Caller, CallPlan, Choose, Launcher, Values
from loopwright.backends.cuda.driver import Kernels, Module, api, entered, failure, primary_context
from loopwright.backends.cuda.launches import Launches
from loopwright.backends.numpy_arrays import note_write
from loopwright.backends.program import WIDEST_ACCESS, Program
from loopwright.backends.sizes import Sizes


class CudaCaller(Caller):
    """The GPU's primary context is current while it allocates, copies and launches."""

    driver = "CUDA"

    def __init__(self, interface: Program, defaults: Sizes, choose: Choose, ordinal: int) -> None:
        super().__init__(interface, defaults, choose)
        self._ordinal, self._context = ordinal, primary_context(ordinal)
        self._context_id, self._current = int(self._context), api().cuCtxGetCurrent
        self._lock = threading.Lock()

    @abstractmethod
    def address(self, value: Any) -> int: ...

    @abstractmethod
    def stream(self) -> int: ...

    @abstractmethod
    def temporary(self, name: str, nbytes: int) -> Any:
        """An array that lasts for as long as the stream needs it."""

    @abstractmethod
    def load(self, program: Program, sizes: Sizes, addresses: Mapping[str, int]) -> Module:
        """The code for these sizes and alignments. It must stay loaded while a launch may be queued."""

    def locate(self, names: Iterable[str], values: Values) -> dict[str, int]:
        return {name: self.address(values[name]) for name in names}

    def run(self, plan: CallPlan, values: Values) -> Values:
        status, current = self._current()
        if status:
            raise failure("cuCtxGetCurrent", status)
        if int(current) == self._context_id:
            return super().run(plan, values)
        with entered(self._context):
            return super().run(plan, values)

    def launcher(self, program: Program, sizes: Sizes) -> Launcher:
        launches, needed = Launches(program, sizes), temporary_bytes(program, sizes)
        variants: dict[tuple[int, ...], Kernels] = {}

        def launch(values: Values, addresses: dict[str, int]) -> None:
            with self._lock:
                if needed:
                    temporaries = {name: self.temporary(name, nbytes) for name, nbytes in needed.items()}
                    addresses = addresses | self.locate(needed, temporaries)
                ordered = [addresses[name] for name in launches.arrays]
                launches.set_arguments(ordered, values)
                if (kernels := variants.get(variant := tuple([at % WIDEST_ACCESS for at in ordered]))) is None:
                    kernels = variants[variant] = Kernels(self.load(program, sizes, addresses), launches)
                kernels.enqueue(self.stream())
            for name in self._outputs:
                note_write(values[name])

        return launch
