"""What printers for GPUs know of an address, since only an aligned vector moves in one instruction there."""

import math
from collections.abc import Mapping

import pymbolic.primitives as p

from loopwright.backends.program import ALIGN_MACRO, WIDEST_ACCESS
from loopwright.codegen import tree as t
from loopwright.codegen.printers.base import Printer
from loopwright.ir.names import identifier
from loopwright.ir.storage import Storage, View


class AligningPrinter(Printer):
    """A subclass starts each local array on `WIDEST_ACCESS` bytes."""

    def __init__(self, module: t.Module) -> None:
        super().__init__(module)
        self._alignments: dict[str, str] = {}

    def _alignment_defaults(self) -> list[str]:
        """The section for the top of the file, if one is needed."""
        note = (
            f"// Define {ALIGN_MACRO}x as {WIDEST_ACCESS} for wide loads and stores, where array x and each of its "
            f"rows start on {WIDEST_ACCESS} bytes."
        )
        return ["\n".join([note, *self._alignments.values()])] if self._alignments else []

    def _alignment_macro(self, name: str) -> str:
        variable = next(v for v in self.current.variables.values() if identifier(v.name) == name)
        macro = f"{ALIGN_MACRO}{variable.name}"
        self._alignments[macro] = f"#ifndef {macro}\n#define {macro} {variable.real.itemsize}\n#endif"
        return macro

    def _alignment(self, storage: Storage, at: t.Index, width: int) -> str:
        """A constant expression for a number of bytes that divides the address."""
        size = storage.real.itemsize
        is_passed = storage.space == "global" or (storage.space == "constant" and storage.initial is None)
        if isinstance(storage, View):
            return str(size)
        if not is_passed and storage.space != "local":  # A cast would keep a private array out of registers.
            return str(size)
        has_rows = is_passed and storage.shape is not None and None not in storage.shape
        rows = [stride.name for stride in storage.strides or () if has_rows and isinstance(stride, p.Variable)]
        multiples = dict.fromkeys(map(identifier, rows), max(1, WIDEST_ACCESS // storage.dtype.itemsize))
        wanted = min(WIDEST_ACCESS, width * size)
        known = math.gcd(wanted, size * divisor(at, multiples))
        if not is_passed or known == size:
            return str(known)
        macro = self._alignment_macro(storage.name)
        return macro if known == wanted else f"({macro} < {known} ? {macro} : {known})"


def divisor(node: t.Expression, multiples: Mapping[str, int]) -> int:
    """A number that divides an index, given `multiples` that divide some names."""
    match node:
        case t.Index(terms, constant):
            return math.gcd(constant, *(weight * divisor(term, multiples) for term, weight in terms))
        case t.Name(name):
            return multiples.get(name, 1)
        case t.Binary("*", left, right):
            return divisor(left, multiples) * divisor(right, multiples)
    return 1
