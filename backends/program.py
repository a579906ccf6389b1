"""A Program: generated source and how to launch it, as plain data that needs no loopy.

Whatever depends on a kernel's sizes is a `Formula`: a Python expression over the kernel's integer arguments and
the counters of enclosing host loops. It may use integers, ``+ - * // %``, comparisons, ``and``, ``or``, ``not``,
``x if c else y``, ``min`` and ``max``.
"""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopwright.backends.device import Target
from loopwright.common.dtypes import make_known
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
"""Source for a GPU assumes only that elements are aligned. A runtime may define this macro, followed by an array's
name, as a power of two up to `WIDEST_ACCESS` that divides its address and, in bytes, each stride that is a size."""

SIZE_MACRO = "LW_SIZE_"
"""A runtime may define this macro, followed by a size's name, as its value. CUDA's compiler then drops the code for
partial tiles where there are none, and works out addresses in advance."""

STATIC_SHARED_BYTES = 48 << 10
"""A CUDA launch with more `local_bytes` than this takes them all as dynamic shared memory."""

C_ENTRY, C_ARGUMENTS, C_SCRATCH_BYTES = "lw_run", "lw_arguments", "lw_scratch_bytes"
"""C source runs its own launches, in ``void lw_run(const lw_arguments *)``. That struct holds the arguments in order,
the temporaries, a pointer to scratch memory and a count of threads (a long). The memory starts on `WIDEST_VECTOR`
bytes, and has ``lw_scratch_bytes`` for each thread. A complex scalar is a pair of reals, and a half one a float.
A struct is passed by value, and lies on a multiple of its `Typed.alignment`, or of `WIDEST_ACCESS` if that is less."""

C_TYPES = {
    "int8": "signed char", "int16": "short", "int32": "int", "int64": "long",
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned int", "uint64": "unsigned long",
    "float32": "float", "float64": "double",
}  # fmt: skip


REACH_START, REACH_STOP = "lw_start", "lw_stop"
"""In `Reach.conditions`: the place of the first element that was passed, and one past that of the last."""

_ADDED = {"is_hashed": True}
"""Marks a field that format 1 began without. At its default it is not written, so that older digests hold."""


@dataclass(frozen=True, kw_only=True)
class Typed:
    name: str
    dtype: str
    """NumPy's name for a number. A struct has ``V`` and its size in bytes, as in ``V8``, and `members`."""
    members: tuple["Member", ...] = field(default=(), metadata=_ADDED)

    def __post_init__(self) -> None:
        make_known(self.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        make_known(self.dtype)

    @functools.cached_property
    def numpy_dtype(self) -> np.dtype:
        """With a struct's members, which ``np.dtype(self.dtype)`` lacks."""
        if not self.members:
            return np.dtype(self.dtype)
        described: Any = {
            "names": [member.name for member in self.members],
            "formats": [(member.numpy_dtype, member.shape) for member in self.members],
            "offsets": [member.offset for member in self.members],
            "titles": [member.title for member in self.members],
            "itemsize": np.dtype(self.dtype).itemsize,
        }
        return np.dtype(described)

    @property
    def type_name(self) -> str:
        """For messages."""
        return str(self.numpy_dtype)

    @property
    def alignment(self) -> int:
        """Bytes that must divide the address of one value. OpenCL's vectors are the structs that have titles."""
        dtype = np.dtype(self.dtype)
        if any(member.title for member in self.members):
            return math.gcd(dtype.itemsize, WIDEST_VECTOR)
        return math.gcd(dtype.itemsize, max((member.alignment for member in self.members), default=dtype.alignment))


@dataclass(frozen=True, kw_only=True)
class Member(Typed):
    offset: int
    """In bytes."""
    shape: tuple[int, ...] = ()
    title: str | None = None
    """A second name, as pyopencl's vector types have."""


@dataclass(frozen=True, kw_only=True)
class Scalar(Typed):
    is_size: bool = False
    """Whether it is an integer on which loop bounds, shapes, strides, offsets or assumptions depend."""


@dataclass(frozen=True, kw_only=True)
class Reach:
    """What is known of an array whose shape is open, or that has an offset."""

    lengths: tuple[Formula | None, ...] | None = None
    """Where the kernel declares the number of axes."""
    strides: tuple[Formula, ...] | None = None
    conditions: tuple[Formula, ...] = ()
    """On the integer arguments, `REACH_START` and `REACH_STOP`. Where one fails, the kernel goes outside the array."""
    untold: tuple[str, ...] = ()
    """The sizes that bear on subscripts for which `conditions` cannot vouch, such as those that are read from data."""
    tuned_count: int | None = None
    """How many elements the array had that a winner was tuned on."""


@dataclass(frozen=True, kw_only=True)
class Array(Typed):
    shape: tuple[Formula, ...] | None
    """None where the kernel leaves the shape open, so that the caller must supply the array."""
    strides: tuple[Formula, ...] | None
    """In elements."""
    is_input: bool = False
    """Whether the kernel reads what the caller put there. An in-place argument is both input and output."""
    is_output: bool = False
    is_constant: bool = False
    """Whether it lives in constant memory."""
    offset: Formula | None = field(default=None, metadata=_ADDED)
    """What the source adds to each index. Such an array is passed by the start of its buffer, as under loopy."""
    reach: Reach | None = field(default=None, metadata={"is_hashed": False})
    """For an open shape or an offset. Programs of the first release have none, so digests leave it out."""
    part_of: str | None = field(default=None, metadata=_ADDED)
    """The argument with `sep` axes of which this is one part."""
    position: tuple[int, ...] = field(default=(), metadata=_ADDED)
    """Its index along those axes."""

    @property
    def declared_lengths(self) -> tuple[Formula | None, ...] | None:
        return self.reach.lengths if self.shape is None and self.reach else self.shape

    @property
    def declared_strides(self) -> tuple[Formula, ...] | None:
        return self.reach.strides if self.shape is None and self.reach else self.strides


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
    to add offsets. In OpenCL, a half scalar is a float. For C, see `C_ENTRY`.
    """
    arguments: tuple[Array | Scalar, ...]
    temporaries: tuple[Array, ...] = ()
    """Global scratch arrays, which the runtime allocates and need not clear."""
    launches: tuple[Launch | HostLoop, ...]
    assumptions: tuple[Formula, ...] = ()
    """Conditions on the sizes. The code is wrong where one fails, so every call checks them."""
    value_assumptions: tuple[Formula, ...] = field(default=(), metadata=_ADDED)
    """The same, where other arguments take part: real numbers, and arrays without axes."""
    build_options: tuple[str, ...] = field(default=(), metadata=_ADDED)
    """The kernel's own options for the compiler, as `c_flags.options_for` gives them."""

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
        fields = _encode(self, is_for_hash=True)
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


def type_fields(dtype: np.dtype) -> dict[str, Any]:
    """The fields of a `Typed` that has this `numpy_dtype`."""
    if dtype.fields is None:
        return {"dtype": dtype.name}
    members = []
    for name in dtype.names or ():
        part, offset, *title = dtype.fields[name]
        details: dict[str, Any] = {"offset": offset, "shape": part.shape, "title": title[0] if title else None}
        members.append(Member(name=name, **type_fields(part.base), **details))
    return {"dtype": f"V{dtype.itemsize}", "members": tuple(members)}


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
    "members": (Member,),
    "reach": (Reach,),
}


def _encode(value: Any, is_for_hash: bool = False) -> Any:
    if dataclasses.is_dataclass(value):
        encoded = {"kind": type(value).__name__}
        for each in dataclasses.fields(value):
            item = getattr(value, each.name)
            if not each.metadata or (item != each.default and (each.metadata["is_hashed"] or not is_for_hash)):
                encoded[each.name] = _encode(item, is_for_hash)
        return encoded
    if isinstance(value, tuple | list):
        return [_encode(item, is_for_hash) for item in value]
    return value.item() if hasattr(value, "item") else value  # NumPy's integers and booleans


def _decode(value: Any, *kinds: type) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, *kinds) for item in value)
    if isinstance(value, dict):
        kind = {kind.__name__: kind for kind in kinds}[value.pop("kind")]
        return kind(**{name: _decode(item, *_RECORDS.get(name, ())) for name, item in value.items()})
    return value
