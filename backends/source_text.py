"""All that runtimes and exporters read out of a Program's source. Stored Programs keep these facts nowhere else."""

import math
import re
from collections.abc import Iterator, Mapping

from loopwright.backends.program import ALIGN_MACRO, NARROW_INDEX_MACRO, WIDEST_ACCESS, WIDEST_VECTOR, Array, Program
from loopwright.common.errors import BuildError

OPENCL_NUMBER = "u?char|u?short|u?int|u?long|float|double"
OPENCL_MOVE = re.compile(r"(v(?:load|store)(?:a?_half)?)(\d+)(_rt[enpz])?")

_OPENCL_BYTES = {"short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}


def takes_macro(program: Program, macro: str) -> bool:
    """Whether the source has a default for `macro`, which a runtime may replace."""
    return f"#ifndef {macro}\n" in program.source


def largest_factor(program: Program, size: str) -> int:
    """The most by which the source multiplies a size. isl turns a test such as ``i // 44 < n`` into ``i < 44 * n``."""
    return max(map(int, re.findall(rf"\b(\d+) \* (?:{size}|u_{size}_)\b", program.source)), default=1)


def alignment_options(program: Program, sizes: Mapping[str, int], addresses: Mapping[str, int]) -> Iterator[str]:
    """The definitions of `ALIGN_MACRO` that hold. An array with no address starts a fresh allocation."""
    for array in (*program.arrays, *program.temporaries):
        if takes_macro(program, ALIGN_MACRO + array.name):
            rows = (sizes[stride] * array.numpy_dtype.itemsize for stride in array.strides or () if stride in sizes)
            yield f"-D{ALIGN_MACRO}{array.name}={math.gcd(WIDEST_ACCESS, addresses.get(array.name, 0), *rows)}"


def alignment_of(program: Program, array: Array) -> int:
    """The bytes that must divide an array's address. Source from loopy's generator may point at vector types."""
    return array.alignment if NARROW_INDEX_MACRO in program.source else WIDEST_VECTOR


def computes_in_double(program: Program) -> bool:
    """For OpenCL. The line stands alone, where a user's preamble would have it under a condition."""
    return "\n\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n\n" in program.source


def opencl_table_bytes(program: Program) -> int:
    """Of the tables in constant memory. Any type but a number's counts as one byte."""
    tables = re.findall(r"^__constant (\w+) \w+\[(\d+)\]", program.source, re.MULTILINE)
    return sum(_OPENCL_BYTES.get(kind.removeprefix("u"), 1) * int(count) for kind, count in tables)


def has_opencl_barrier(program: Program) -> bool:
    return "barrier" in program.source


def with_additions(program: Program, *, offsets: bool = False, idles: bool = False) -> str:
    """OpenCL source, with more in each function.

    `offsets` adds a parameter for each array argument: where in its buffer it starts. With `idles`, a function returns
    at once if all its pointers are null.
    """
    source, arrays = program.source, {array.name for array in program.arrays}
    every = arrays | {temporary.name for temporary in program.temporaries}
    for launch in {launch.name: launch for launch in program.functions if offsets or idles}.values():
        found = re.search(rf"\b{re.escape(launch.name)}\(([^()]*)\)\s*\{{", source)
        if found is None:
            raise BuildError(f"the source of {program.name} has no function {launch.name!r}.")
        parameters = zip(found[1].split(","), launch.arguments, strict=False)
        pointers = {name: re.findall(r"\w+", parameter)[-1] for parameter, name in parameters if name in every}
        moved = [pointer for name, pointer in pointers.items() if offsets and name in arrays]
        added = "".join(f", long const lw_offset_{pointer}" for pointer in moved)
        start = f" if (!{' && !'.join(pointers.values())}) return;" * idles
        start += "".join(f" {pointer} += lw_offset_{pointer};" for pointer in moved)
        source = f"{source[: found.end(1)]}{added})\n{{{start}{source[found.end() :]}"
    return source


def called_names(source: str) -> set[str]:
    return set(re.findall(r"\b(\w+)\s*\(", source))


def opencl_vectors(source: str) -> Iterator[tuple[str, int]]:
    """The type and lanes of each vector. One that is loaded, and whose type is never named, counts as the widest."""
    named = re.findall(rf"\b(?:convert_|as_)?({OPENCL_NUMBER})(\d+)(?:\b|_sat|_rt)", source)
    named += re.findall(rf"\bLW_UNALIGNED\(({OPENCL_NUMBER}), (\d+)\)", source)
    pointee = "double" if re.search(r"\b(double|u?long)\b[\w ]*[*[]", source) else "float"
    named += [("float" if "half" in move else pointee, lanes) for move, lanes, _ in OPENCL_MOVE.findall(source)]
    return ((kind, int(lanes)) for kind, lanes in named)


def cuda_synchronises(source: str) -> bool:
    """Whether the threads of a block wait for one another."""
    return bool(re.search(r"__syncthreads|__shfl|cp\.async", source)) or has_warp_instructions(source)


def uses_tf32(program: Program) -> bool:
    return ".tf32.tf32." in program.source


def has_warp_instructions(source: str) -> bool:
    return bool(re.search(r"(mma|ldmatrix)\.sync", source))


def cuda_for_host(source: str) -> str:
    """CUDA source as the emulator builds it, but for its PTX: with a function `lw_enter_NAME` for each kernel."""
    source = re.sub(r"extern (__shared__ .*)\[\];", r"\1[LW_DYNAMIC_BYTES];", source)
    # Without an initializer, g++ would construct an array of halves at its first use.
    source = re.sub(r"(__shared__ [^;=]*\]);", r"\1 = {};", source)
    for name in re.findall(r"__global__\s[^;{]*?void\s+(\w+)\(", source):
        source += f'\nextern "C" void lw_enter_{name}(void **arguments) {{ lw_call({name}, arguments); }}'
    return source
