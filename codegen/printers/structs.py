"""The declaration of a struct that has the layout of a NumPy dtype."""

import hashlib
from collections.abc import Callable

import numpy as np

from loopwright.backends.program import WIDEST_ACCESS, Typed, type_fields
from loopwright.codegen.tree import member_name
from loopwright.ir.storage import Storage
from loopwright.ir.value_types import is_vector_type


def typedef(dtype: np.dtype, spell: Callable[[np.dtype], str]) -> tuple[str, str]:
    """A name that stands for just this layout, and the text. `spell` gives the types of the members."""
    described, lines, end = Typed(name="", **type_fields(dtype)), [], 0
    for member in sorted(described.members, key=lambda member: member.offset):
        stored = Storage(name=member.name, dtype=member.numpy_dtype, space="value")
        kind = spell(np.dtype(np.uint16) if stored.real == np.float16 else stored.real)
        name = member_name(dtype, member.name) + "".join(f"[{n}]" for n in member.shape) + "[2]" * (stored.parts > 1)
        lines += [f"char lw_gap{end}[{member.offset - end}];"] * (member.offset > end)
        has_two_names = is_vector_type(dtype) and member.title
        lines.append(f"union {{ {kind} {name}, {member.title}; }};" if has_two_names else f"{kind} {name};")
        end = member.offset + dtype[member.name].itemsize
    lines += [f"char lw_gap{end}[{dtype.itemsize - end}];"] * (dtype.itemsize > end)
    alignment = min(described.alignment, WIDEST_ACCESS)  # NumPy gives no more.
    text = "\n  ".join([f"typedef struct __attribute__((aligned({alignment}))) {{", *lines])
    name = f"lw_struct_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return name, f"{text}\n}} {name};"
