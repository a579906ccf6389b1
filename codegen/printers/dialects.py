"""What lets the user's own code, written for one target, compile on another.

Each definition is added only if that code uses its name and does not define it. What has none here, such as
``get_global_id`` in C, is left for the compiler to name.
"""

import re
from collections.abc import Mapping

from loopwright.backends.device import Target
from loopwright.codegen.tree import UserCode


def _table(*lines: str) -> dict[str, str]:
    """Each macro or typedef, by the name that it defines."""
    listed = [line for text in lines for line in text.strip().splitlines()]
    return {re.findall(r"#define (\w+)|(\w+);$", line)[0][line.startswith("typedef")]: line for line in listed}


_OF_OPENCL = _table(
    *(f"typedef unsigned {name} u{name};" for name in ("char", "short", "int", "long")),
    *(f"#define {prefix}{space}" for prefix in ("__", "") for space in ("global", "local")),
    *(f"#define {prefix}constant const" for prefix in ("__", "")),
    *(f"#define {way}_{f}(x) {f}(x)" for way in ("native", "half") for f in ("cos", "exp", "log", "sin", "sqrt")),
    *(f"#define convert_{name}(x) (({name}) (x))" for name in ("int", "long", "float", "double")),
    """
#define __private
#define convert_uint(x) ((unsigned) (x))
#define mad(a, b, c) ((a) * (b) + (c))
#define mad24(a, b, c) ((a) * (b) + (c))
#define mul24(a, b) ((a) * (b))
#define mix(a, b, t) ((a) + ((b) - (a)) * (t))
#define step(edge, x) ((x) < (edge) ? 0.0f : 1.0f)
#define sign(x) ((x) > 0 ? 1.0f : (x) < 0 ? -1.0f : 0.0f)
#define clamp(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))
#define select(a, b, c) ((c) ? (b) : (a))
#define sincos(x, other) (*(other) = cos(x), sin(x))
#define clz(x) ((x) == 0 ? 8 * (int) sizeof(x) : LW_CLZ(LW_BITS_OF(x)) + 8 * (int) sizeof(x) - 64)
#define popcount(x) LW_POPCOUNT(LW_BITS_OF(x))
#define M_PI_F 3.14159265358979323846f
#define MAXFLOAT 3.402823466e38f
""",
)

_BITS_OF = "#define LW_BITS_OF(x) ((unsigned long long) (x) & ~0ull >> (64 - 8 * sizeof(x)))"
_HEADERS = {
    "stdbool": "bool true false",
    "float": "FLT_MAX FLT_MIN FLT_EPSILON DBL_MAX DBL_MIN DBL_EPSILON",
    "limits": "INT_MAX INT_MIN UINT_MAX LONG_MAX LONG_MIN ULONG_MAX",
    "stdint": "int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t",
    "stddef": "size_t",
    "stdio": "printf",
}
_IN_ANY_C = {name: f"#include <{header}.h>" for header, names in _HEADERS.items() for name in names.split()}
_OF_CUDA = _table("#define __device__", "#define __host__")
_MATHS = "acos asin atan atan2 ceil copysign cos cosh erf exp fabs floor fmax fmin fmod log pow sin sinh sqrt tan tanh"
_OF_C = _table(*(f"#define {name}f {name}" for name in _MATHS.split()))

Borrowed = Mapping[Target, Mapping[str, str]]
"""For the code of each language, the definitions that one target has to add, by name."""

IN_C: Borrowed = {
    "c": _IN_ANY_C,
    "cuda": _IN_ANY_C | _OF_CUDA,
    "opencl": _IN_ANY_C
    | _OF_OPENCL
    | _table(
        *(
            f"#define as_{to}(x) ((union {{ __typeof__(x) from; {to} to; }}) {{x}}).to"
            for to in ("int", "long", "float", "double")
        ),
        _BITS_OF,
        """
#define as_uint(x) ((union { __typeof__(x) from; unsigned to; }) {x}).to
#define private
#define LW_CLZ __builtin_clzll
#define LW_POPCOUNT __builtin_popcountll
#define min(a, b) ((b) < (a) ? (b) : (a))
#define max(a, b) ((a) < (b) ? (b) : (a))
#define abs(x) ((x) < 0 ? -(x) : (x))
#define rsqrt(x) (1 / sqrt(x))
#define exp10(x) __builtin_exp10(x)
""",
    ),
}

_IN_ANY_CUDA = _table(
    _BITS_OF,
    """
#define restrict __restrict__
#define M_PI 3.14159265358979323846
#define M_E 2.71828182845904523536
#define INT_MAX 2147483647
#define INT_MIN (-2147483647 - 1)
#define FLT_MAX 3.402823466e38f
#define DBL_MAX 1.7976931348623157e308
""",
)

IN_CUDA: Borrowed = {
    "cuda": {},
    "c": _IN_ANY_CUDA,
    "opencl": _IN_ANY_CUDA
    | _OF_OPENCL
    | _table("""
#define LW_CLZ __clzll
#define LW_POPCOUNT __popcll
#define as_float(x) __int_as_float(x)
#define as_int(x) ((int) __float_as_uint(x))
#define as_uint(x) __float_as_uint(x)
#define lid(n) ((int) get_local_id(n))
#define gid(n) ((int) get_group_id(n))
#define get_local_id(n) ((n) == 0 ? threadIdx.x : (n) == 1 ? threadIdx.y : threadIdx.z)
#define get_group_id(n) ((n) == 0 ? blockIdx.x : (n) == 1 ? blockIdx.y : blockIdx.z)
"""),
}

IN_OPENCL: Borrowed = {
    "opencl": _table("#define lid(n) ((int) get_local_id(n))", "#define gid(n) ((int) get_group_id(n))"),
    "c": _OF_C,
    "cuda": _OF_C | _OF_CUDA,
}

_HEAD = re.compile(r"""//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\])*"|^[ \t]*#(?:.*\\\n)*.*|[{};]""", re.MULTILINE)


def definitions(code: UserCode, borrowed: Borrowed) -> dict[str, str]:
    """Those that `code` needs and lacks, by name, with those that they need in turn."""
    own, table, found = "\n".join(text for _, text in code.preambles), borrowed.get(code.language, {}), {}
    pending = sorted(code.words & table.keys())
    for name in pending:
        is_defined = rf"#\s*define\s+{name}\b|typedef[^;]*\b{name}\s*;|\w[\s*]+{name}\s*\([^;{{}}]*\)\s*{{"
        if name not in found and not re.search(is_defined, own):
            found[name] = table[name]
            pending += [word for word in re.findall(r"\w+", table[name]) if word in table]
    return found


def without_standard_headers(text: str) -> str:
    """For compilers that have the maths built in, and no such files."""
    return re.sub(r"^[ \t]*#include <(?:c?math|stdio|stdlib|stdbool)(?:\.h)?>", "", text, flags=re.MULTILINE)


def for_c(text: str) -> str:
    """In C, unlike OpenCL, a function that is only `inline` has no definition to link with."""
    return re.sub(r"\b(static\s+)?inline\b(\s+static\b)?", "static inline", text)


def for_cuda(text: str) -> str:
    """Mark the functions and the tables at file scope for the device."""
    done, start, depth = [], 0, 0
    for mark in _HEAD.finditer(text):
        before, start = text[start : mark.start()], mark.end()
        if (
            depth == 0
            and mark[0] in "{;"
            and re.search(r"\w[\s*]+\w+\s*\([^=]*\)\s*$|\w\s*(\[.*\]\s*)+=\s*$", before, re.DOTALL)
        ):
            before = re.sub(r"^\s*(?!\s|typedef)", r"\g<0>__device__ ", before, count=1)
        depth += (mark[0] == "{") - (mark[0] == "}")
        is_macro = mark[0].lstrip().startswith("#")
        done += [before, re.sub(r"\binline\b", "__device__ inline", mark[0]) if is_macro else mark[0]]
    return "".join(done) + text[start:]
