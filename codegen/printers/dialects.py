"""What lets the user's own code, written for one target, compile on another.

Each definition is added only if that code uses its name and does not define it. What has none here, such as
``get_global_id`` in C, is left for the compiler to name.
"""

import re
from collections.abc import Iterator, Mapping

from loopwright.codegen.tree import UserCode

_UNARY = (
    "acos asin atan ceil cos cosh erf erfc exp exp2 fabs floor log log10 log2 rint round sin sinh sqrt tan tanh trunc"
)
_FUNCTIONS = [*_UNARY.split(), "atan2", "copysign", "fma", "fmax", "fmin", "fmod", "hypot", "pow"]
_CASTS = {
    "int": "int",
    "uint": "unsigned",
    "long": "long",
    "ulong": "unsigned long",
    "float": "float",
    "double": "double",
}


def _macros(meanings: Mapping[str, str]) -> dict[str, str]:
    return {head.partition("(")[0]: f"#define {head} {body}".strip() for head, body in meanings.items()}


_FROM_OPENCL = {
    **{f"u{name}": f"typedef unsigned {name} u{name};" for name in ("char", "short", "int", "long")},
    **_macros(dict.fromkeys(["__global", "global", "__local", "local", "__private"], "")),
    **_macros(
        {
            f"{prefix}{name}(x)": f"{name}(x)"
            for prefix in ("native_", "half_")
            for name in ("cos", "exp", "log", "sin", "sqrt")
        }
    ),
    **_macros({f"convert_{name}(x)": f"(({kind}) (x))" for name, kind in _CASTS.items()}),
    **_macros(
        {"mad(a, b, c)": "((a) * (b) + (c))", "mul24(a, b)": "((a) * (b))", "mad24(a, b, c)": "((a) * (b) + (c))"}
    ),
    **_macros({"mix(a, b, t)": "((a) + ((b) - (a)) * (t))", "step(edge, x)": "((x) < (edge) ? 0 : 1)"}),
    **_macros({"clamp(x, low, high)": "((x) < (low) ? (low) : (x) > (high) ? (high) : (x))"}),
    **_macros({"select(a, b, c)": "((c) ? (b) : (a))", "sign(x)": "((x) > 0 ? 1 : (x) < 0 ? -1 : 0)"}),
    **_macros({"M_PI_F": "3.14159265358979323846f", "MAXFLOAT": "3.402823466e38f"}),
}

_WIDE = "(sizeof(x) == 8 ? {0}ll(x) : {0}((unsigned) (x) & (sizeof(x) < 4 ? (1u << 8 * (sizeof(x) & 3)) - 1 : ~0u)){1})"
_NARROW_BITS = " - (sizeof(x) < 4 ? 32 - 8 * (int) sizeof(x) : 0)"
_BITS = "((union {{ {0} from; {1} to; }}) {{x}}).to"

IN_C = {
    **_FROM_OPENCL,
    **_macros({"__constant": "const", "constant": "const", "private": "", "__device__": "", "__host__": ""}),
    **_macros({"clz(x)": f"((x) == 0 ? 8 * (int) sizeof(x) : {_WIDE.format('__builtin_clz', _NARROW_BITS)})"}),
    **_macros({"popcount(x)": _WIDE.format("__builtin_popcount", ""), "rsqrt(x)": "(1 / sqrt(x))"}),
    **_macros({"min(a, b)": "((b) < (a) ? (b) : (a))", "max(a, b)": "((a) < (b) ? (b) : (a))"}),
    **_macros({"abs(x)": "((x) < 0 ? -(x) : (x))"}),
    **_macros(
        {"as_float(x)": _BITS.format("unsigned", "float"), "as_double(x)": _BITS.format("unsigned long", "double")}
    ),
    **_macros(
        {f"as_{name}(x)": _BITS.format("__typeof__(x)", _CASTS[name]) for name in ("int", "uint", "long", "ulong")}
    ),
    **dict.fromkeys(["bool", "true", "false"], "#include <stdbool.h>"),
    **dict.fromkeys(["FLT_MAX", "FLT_MIN", "FLT_EPSILON", "DBL_MAX", "DBL_MIN", "DBL_EPSILON"], "#include <float.h>"),
    **dict.fromkeys(["INT_MAX", "INT_MIN", "UINT_MAX", "LONG_MAX", "LONG_MIN", "ULONG_MAX"], "#include <limits.h>"),
    **dict.fromkeys([f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)], "#include <stdint.h>"),
    "size_t": "#include <stddef.h>",
    "printf": "#include <stdio.h>",
}

IN_CUDA = {
    **_FROM_OPENCL,
    **_macros({"__constant": "const", "constant": "const", "restrict": "__restrict__"}),
    **_macros({"clz(x)": _WIDE.format("__clz", _NARROW_BITS), "popcount(x)": _WIDE.format("__popc", "")}),
    **_macros(
        {"as_float(x)": "__int_as_float(x)", "as_int(x)": "__float_as_int(x)", "as_uint(x)": "__float_as_uint(x)"}
    ),
    **_macros({"M_PI": "3.14159265358979323846", "M_E": "2.71828182845904523536"}),
    **_macros({"INT_MAX": "2147483647", "INT_MIN": "(-2147483647 - 1)", "FLT_MAX": "3.402823466e38f"}),
    **_macros({"lid(n)": "((int) (&threadIdx.x)[n])", "gid(n)": "((int) (&blockIdx.x)[n])"}),
    **_macros({"get_local_id(n)": "(&threadIdx.x)[n]", "get_group_id(n)": "(&blockIdx.x)[n]"}),
}

IN_OPENCL = {
    **_macros({f"{name}f": name for name in _FUNCTIONS}),
    **_macros({"lid(n)": "((int) get_local_id(n))", "gid(n)": "((int) get_group_id(n))"}),
    **_macros({"__device__": "", "__host__": ""}),
}

_HEAD = re.compile(r"""//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\])*"|^[ \t]*#(?:.*\\\n)*.*|[{};]""", re.MULTILINE)


def definitions(code: UserCode, table: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Those of `table` that `code` needs, by name."""
    own = "\n".join(text for _, text in code.preambles)
    for name in sorted(code.words & table.keys()):
        is_defined = rf"#\s*define\s+{name}\b|typedef[^;]*\b{name}\s*;|\w[\s*]+{name}\s*\([^;{{}}]*\)\s*{{"
        is_variable = (
            re.search(rf"\b{name}\s*[=;\[,)]", own)
            and not name.isupper()
            and name in ("global", "local", "constant", "private")
        )
        if not re.search(is_defined, own) and not is_variable:
            yield name, table[name]


def without_standard_headers(text: str) -> str:
    """For compilers that have the maths built in, and no such files."""
    return re.sub(r"^[ \t]*#include <(?:c?math|stdio|stdlib|stdbool)(?:\.h)?>", "", text, flags=re.MULTILINE)


def for_c(text: str) -> str:
    """In C, unlike OpenCL, a function that is only `inline` has no definition to link with."""
    return re.sub(r"\b(static\s+)?inline\b(\s+static\b)?", "static inline", text)


def for_cuda(text: str) -> str:
    """Mark the functions and the tables at file scope for the device, unless the text is CUDA already."""
    if "__device__" in text:
        return text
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
