"""OpenCL C for a GPU. `vloadn` promises only one element's alignment, so there it is n loads."""

import dataclasses
from collections.abc import Callable, Sequence

from loopwright.backends.program import WIDEST_ACCESS
from loopwright.codegen import tree as t
from loopwright.codegen.printers.alignment import AligningPrinter
from loopwright.codegen.printers.opencl import OpenCL
from loopwright.ir.storage import Storage


class OpenCLForGpu(OpenCL, AligningPrinter):
    features = dataclasses.replace(OpenCL.features, local_alignment=WIDEST_ACCESS)

    def sections(self, functions: Sequence[str]) -> list[str]:
        return self._alignment_defaults() + super().sections(functions)

    def declare(self, storage: Storage, initial: str | None) -> str:
        if storage.space == "local":
            storage = dataclasses.replace(storage, alignment=max(storage.alignment, WIDEST_ACCESS))
        return super().declare(storage, initial)

    def _known(self, storage: Storage, at: t.Index, width: int, mask: str | None) -> str | None:
        """The alignment of a whole vector, if that may be more than one element's."""
        if mask or width == 1 or storage.real.itemsize < 4 or storage.is_uncached:
            return None
        known = self._alignment(storage, at, width)
        return None if known == str(storage.real.itemsize) else known

    def _cases(self, storage: Storage, width: int, move: Callable[[int, range], str]) -> list[str]:
        """`move` spells one case, given the lanes of a piece and where the pieces start."""
        lengths = [n for n in (4, 2) if n <= width and n * storage.real.itemsize <= WIDEST_ACCESS]
        return [f"if (known >= {n * storage.real.itemsize}) {move(n, range(0, width, n))}" for n in lengths]

    def load(self, storage: Storage, at: t.Index, width: int, mask: str | None) -> str:
        if (known := self._known(storage, at, width, mask)) is None:
            return super().load(storage, at, width, mask)
        pointee = f"const __{storage.space} {self.type(storage.real)}"

        def move(length: int, starts: range) -> str:
            pieces = [f"*({pointee}{length} *) (at + {start})" for start in starts]
            return f"return {self.vector(pieces, storage.real, width)};"

        vector = self.type(storage.real, width)
        body = [*self._cases(storage, width, move), f"return vload{width}(0, at);"]
        name = self.function(f"lw_load_{storage.space}_{vector}", vector, f"{pointee} *at, int known", *body)
        return f"{name}({self._pointer(storage, at)}, {known})"

    def store(self, storage: Storage, at: t.Index, text: str, width: int, mask: str | None) -> str:
        if (known := self._known(storage, at, width, mask)) is None:
            return super().store(storage, at, text, width, mask)
        pointee = f"__{storage.space} {self.type(storage.real)}"

        def move(length: int, starts: range) -> str:
            lanes = {start: "".join(f"{lane:x}" for lane in range(start, start + length)) for start in starts}
            writes = [f"*({pointee}{length} *) (at + {start}) = value.s{some};" for start, some in lanes.items()]
            return f"{{ {' '.join(writes)} return; }}"

        vector = self.type(storage.real, width)
        body = [*self._cases(storage, width, move), f"vstore{width}(value, 0, at);"]
        parameters = f"{pointee} *at, {vector} value, int known"
        name = self.function(f"lw_store_{storage.space}_{vector}", "void", parameters, *body)
        return f"{name}({self._pointer(storage, at)}, {text}, {known});"
