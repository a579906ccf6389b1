"""A Program: generated source and how to launch it, as plain data that needs no loopy.

Whatever depends on a kernel's sizes is a `Formula`: a Python expression over the kernel's integer arguments and
the counters of enclosing host loops. It may use integers, ``+ - * // %``, comparisons, ``and``, ``or``, ``not``,
``x if c else y``, ``min`` and ``max``.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from loopwright.backends.device import Target
from loopwright.common.errors import InputError

Formula = str

FORMAT_VERSION = 1

NARROW_INDEX_MACRO = "LW_NARROW_INDEX"
"""Indices are 64 bits wide. A runtime may define this macro for 32-bit ones, where every array and size fits."""

NARROW_LIMIT = 1 << 30
"""What fits is below this: half the range of int32, since padded loops count past the ends of arrays."""

WIDEST_ACCESS = 16
"""Bytes that one CUDA instruction can load or store, at an address that they divide."""

WIDEST_VECTOR = 128
"""Bytes in OpenCL's largest type."""

ALIGN_MACRO = "LW_ALIGN_"
"""CUDA source assumes only that elements are aligned. A runtime may define this macro, followed by an array's name,
as a power of two up to `WIDEST_ACCESS` that divides the array's address and, in bytes, each stride that is a size."""

SIZE_MACRO = "LW_SIZE_"
"""A runtime may define this macro, followed by a size's name, as its value. CUDA's compiler then drops the code for
partial tiles where there are none, and works out addresses in advance."""

STATIC_SHARED_BYTES = 48 << 10
"""A CUDA launch with more `local_bytes` than this takes them all as dynamic shared memory."""

C_ENTRY, C_ARGUMENTS, C_SCRATCH_BYTES = "lw_run", "lw_arguments", "lw_scratch_bytes"
"""C source runs its own launches, in ``void lw_run(const lw_arguments *)``. That struct holds the arguments in order,
the temporaries, a pointer to scratch memory and a count of threads (a long). The memory starts on `WIDEST_VECTOR`
bytes, and has ``lw_scratch_bytes`` for each thread. A complex scalar is a pair of reals, and a half one a float."""

C_TYPES = {
    "int8": "signed char", "int16": "short", "int32": "int", "int64": "long",
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned int", "uint64": "unsigned long",
    "float32": "float", "float64": "double",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Scalar:
    name: str
    dtype: str
    is_size: bool = False
    """Whether loop bounds, shapes or strides depend on it."""


@dataclass(frozen=True, kw_only=True)
class Array:
    name: str
    dtype: str
    shape: tuple[Formula, ...] | None
    """None where the kernel leaves the shape open, so that the caller must supply the array."""
    strides: tuple[Formula, ...] | None
    """In elements."""
    is_input: bool = False
    """Whether the kernel reads what the caller put there. An in-place argument is both input and output."""
    is_output: bool = False
    is_constant: bool = False
    """Whether it lives in constant memory."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One run of one device function. It is skipped if any count of groups is below 1."""

    name: str
    arguments: tuple[str, ...]
    """In the function's order: names of arguments, temporaries and host loop counters (which are int32)."""
    groups: tuple[Formula, ...]
    items: tuple[int, ...]
    """The shape of a work-group, with as many axes as `groups` (one to three)."""
    local_bytes: int = 0
    private_bytes: int = 0
    """For each work-item."""
    has_barrier: bool = False
    resident_groups: int = 0
    """How many work-groups the CUDA compiler is told to fit on one multiprocessor. 0 leaves it open."""


@dataclass(frozen=True, kw_only=True)
class HostLoop:
    """A sequential loop around global barriers, which the host runs: ``for counter in range(start, stop)``."""

    counter: str
    start: Formula
    stop: Formula
    body: tuple["Launch | HostLoop", ...]


@dataclass(frozen=True, kw_only=True)
class Program:
    name: str
    target: Target
    source: str
    """Stands alone: it includes no header of ours or of pyopencl.

    In OpenCL and CUDA, each device function reads ``void NAME(parameters)\\n{``, with its parameters in the order of
    `Launch.arguments`, no parentheses among them, and pointers that can be assigned to. `source_text` relies on this
    to add offsets. For C, see `C_ENTRY`.
    """
    arguments: tuple[Array | Scalar, ...]
    temporaries: tuple[Array, ...] = ()
    """Global scratch arrays, which the runtime allocates and need not clear."""
    launches: tuple[Launch | HostLoop, ...]
    assumptions: tuple[Formula, ...] = ()
    """Conditions on the sizes. The code is wrong where one fails, so every call checks them."""

    @property
    def arrays(self) -> tuple[Array, ...]:
        return tuple(argument for argument in self.arguments if isinstance(argument, Array))

    @property
    def size_names(self) -> tuple[str, ...]:
        return tuple(arg.name for arg in self.arguments if isinstance(arg, Scalar) and arg.is_size)

    @property
    def functions(self) -> tuple[Launch, ...]:
        """Every launch as written, those inside host loops included."""
        return tuple(_leaves(self.launches))

    def digest(self) -> str:
        """A hash of all that runs, the same in every process."""
        fields = _encode(self)
        del fields["name"]
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, "program": _encode(self)}, sort_keys=True)

    @staticmethod
    def from_json(text: str) -> "Program":
        try:
            stored = json.loads(text.lstrip("\ufeff"))
            version = stored["version"]
            program = _decode(stored["program"], Program) if version == FORMAT_VERSION else None
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"this is not a stored program ({type(error).__name__}: {error}).") from None
        if version != FORMAT_VERSION:
            raise InputError(
                f"the program is stored in format {version!r}, and this Loopwright reads format {FORMAT_VERSION}."
            )
        if not isinstance(program, Program):
            raise InputError("this is not a stored program.")
        return program


def _leaves(body: Iterable[Launch | HostLoop]) -> Iterator[Launch]:
    for node in body:
        if isinstance(node, HostLoop):
            yield from _leaves(node.body)
        else:
            yield node


_RECORDS: dict[str, tuple[type, ...]] = {
    "arguments": (Array, Scalar),
    "temporaries": (Array,),
    "launches": (Launch, HostLoop),
    "body": (Launch, HostLoop),
}


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"kind": type(value).__name__, **fields}
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    return value.item() if hasattr(value, "item") else value  # NumPy's integers and booleans


def _decode(value: Any, *kinds: type) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, *kinds) for item in value)
    if isinstance(value, dict):
        kind = {kind.__name__: kind for kind in kinds}[value.pop("kind")]
        return kind(**{name: _decode(item, *_RECORDS.get(name, ())) for name, item in value.items()})
    return value
