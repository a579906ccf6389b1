"""The inline PTX of CUDA source, respelt as calls of the emulator.

Shapes, types and the order of operands come from the text that NVRTC sees. The fragments are given as CuTe's layouts,
and share nothing with the generator's formulas, so that a mistake in one cannot cancel a mistake in the other.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_STRINGS = r'(?:"(?:[^"\\]|\\.)*"\s*)+'
_STATEMENT = re.compile(rf"\basm\s*(?:volatile\s*)?\(\s*({_STRINGS})((?::[^;]*?)?)\)\s*;")
_OPERAND = re.compile(r'"[=+]?[a-z]"\s*(\(.*?\))\s*(?=[,:]\s*(?:"|:|$)|$)', re.DOTALL)

Operands = Sequence[Sequence[str]]
"""Of one instruction. Each is the C++ for its registers: several if it stands in braces."""


class _Layout(NamedTuple):
    """From the indices of a lane and of its element, each with the first varying fastest, to a place in a matrix.

    Places count down the columns of A (m by k), B (n by k) and C (m by n). Lanes always have the shape (4, 8).
    """

    lane_strides: tuple[int, int]
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @property
    def places(self) -> np.ndarray:
        """By lane and element."""
        indices = np.indices((*self.shape, 4, 8)[::-1])
        return np.tensordot((*self.strides, *self.lane_strides)[::-1], indices, 1).reshape(32, -1)


_BY_ONES = {
    (8, 4): _Layout((8, 1)),
    (8, 8): _Layout((8, 1), (2,), (32,)),
    (8, 16): _Layout((8, 1), (4,), (32,)),
    (16, 4): _Layout((16, 1), (2,), (8,)),
    (16, 8): _Layout((16, 1), (2, 2), (8, 64)),
    (16, 16): _Layout((16, 1), (2, 4), (8, 64)),
}
_BY_PAIRS = {
    (8, 8): _Layout((16, 1), (2,), (8,)),
    (8, 16): _Layout((16, 1), (2, 2), (8, 64)),
    (16, 8): _Layout((32, 1), (2, 2), (16, 8)),
    (16, 16): _Layout((32, 1), (2, 2, 2), (16, 8, 128)),
}
_SHAPES = {
    "f64.f64.f64.f64": ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"),
    "f32.tf32.tf32.f32": ("m16n8k4", "m16n8k8"),
    "f32.f16.f16.f32": ("m16n8k8", "m16n8k16"),
    "f32.bf16.bf16.f32": ("m16n8k8", "m16n8k16"),
}


def respelt(source: str) -> str:
    """Each statement keeps its lines. One that has no model stops the build, unless the preprocessor drops it."""
    return _STATEMENT.sub(lambda found: _statement(*found.groups()) + "\n" * found[0].count("\n"), source)


def _statement(strings: str, constraints: str) -> str:
    text = re.sub(r"\\[nt]", " ", "".join(re.findall(r'"(.*?)"', strings)))
    values = [" ".join(value.split()) for value in _OPERAND.findall(constraints)]
    calls = []
    for instruction in filter(None, map(str.strip, text.split(";"))):
        try:
            calls.append(_instruction(instruction, values))
        except (LookupError, ValueError):
            calls.append(f'static_assert(false, "cuda-cpu has no model of: {instruction}");')
    return f"{{ {' '.join(calls)} }}"


def _instruction(text: str, values: Sequence[str]) -> str:
    name, _, rest = text.partition(" ")
    operands = [
        [
            re.sub(r"%(\d+)", lambda found: values[int(found[1])], each.strip())
            for each in group.strip("{[]}").split(",")
        ]
        for group in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)
    ]
    for pattern, model in _MODELS.items():
        if found := re.fullmatch(pattern, name):
            return model(operands, *found.groups())
    raise LookupError(name)


def _elements(registers: Sequence[str], kind: str) -> list[str]:
    if kind in ("f16", "bf16"):
        return [f"lw_from_{kind}({register} >> {shift})" for register in registers for shift in (0, 16)]
    return [f"lw_from_tf32({register}, __LINE__)" if kind == "tf32" else register for register in registers]


def _mma(operands: Operands, shape: str, types: str) -> str:
    d, a, b, c = operands
    m, n, k = map(int, re.findall(r"\d+", shape))
    kind = types.split(".")[1]
    layouts = _BY_PAIRS if kind in ("f16", "bf16") else _BY_ONES
    places = [layout.places for layout in (layouts[m, k], layouts[n, k], _BY_PAIRS[m, n])]
    given = [_elements(a, kind), _elements(b, kind), list(c)]
    if shape not in _SHAPES[types] or len(d) != len(c) or [*map(len, given)] != [each.shape[1] for each in places]:
        raise ValueError(shape)
    starts = (0, m * k, (m + n) * k)
    table = np.hstack([start + each for start, each in zip(starts, places, strict=True)])
    return (
        f"{{ static const short lw_places[] = {{{','.join(map(str, table.flat))}}}; "
        f"double lw_held[] = {{{', '.join(element for elements in given for element in elements)}}}; "
        f"lw_mma(lw_held, lw_places, {m}, {n}, {k}, {int(kind != 'f64')}, __LINE__); "
        f"{_assigned(d, table.shape[1] - len(d))} }}"
    )


def _assigned(registers: Sequence[str], first: int = 0) -> str:
    return " ".join(f"{register} = lw_held[{number}];" for number, register in enumerate(registers, first))


def _ldmatrix(operands: Operands, count: str, transposed: str | None) -> str:
    registers, (address,) = operands
    if len(registers) != int(count):
        raise ValueError(count)
    call = f"lw_ldmatrix(lw_held, {address}, {count}, {int(bool(transposed))}, __LINE__);"
    return f"{{ unsigned lw_held[4]; {call} {_assigned(registers)} }}"


def _copy(operands: Operands, cache: str) -> str:
    (target,), (source,), (size,), *rest = operands
    ((taken,),) = rest or [[size]]
    is_known = f"{size} == 16" + f" || {size} == 8 || {size} == 4" * (cache == "ca")
    return (
        f'static_assert({is_known}, "cp.async.{cache} cannot copy that many bytes"); '
        f"lw_copy_async({target}, (const char *) ({source}), {size}, {taken}, __LINE__);"
    )


def _spelt(template: str) -> Callable[..., str]:
    """`template` numbers the registers from 0, and names the part of the instruction that varies `kind`."""

    def model(operands: Operands, kind: str = "") -> str:
        return template.format(*(register for operand in operands for register in operand), kind=kind)

    return model


_MODELS: dict[str, Callable[..., str]] = {
    r"mma\.sync\.aligned\.(m\d+n\d+k\d+)\.row\.col\.(.+)": _mma,
    r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16": _ldmatrix,
    r"cp\.async\.(ca|cg)\.shared\.global": _copy,
    r"cp\.async\.commit_group": _spelt("lw_commit_copies();"),
    r"cp\.async\.wait_group": _spelt("lw_await_copies({0});"),
    r"cp\.async\.wait_all": _spelt("lw_commit_copies(); lw_await_copies(0);"),
    r"cvt\.rna\.tf32\.f32": _spelt("{0} = lw_to_tf32({1});"),
    r"cvt\.rn\.(b?f16)\.f32": _spelt("{0} = lw_to_{kind}({1});"),
    r"cvt\.rn\.(b?f16)x2\.f32": _spelt("{0} = (unsigned) lw_to_{kind}({1}) << 16 | lw_to_{kind}({2});"),
    r"cvt\.f32\.(b?f16)": _spelt("{0} = lw_from_{kind}({1});"),
    r"mov\.b32": _spelt("{0} = {1} | (unsigned) {2} << 16;"),
}
