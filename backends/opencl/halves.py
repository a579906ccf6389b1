"""A prelude for drivers whose built-in functions are wrong on wide vectors: it has them work on halves.

Such a driver compiles kernels and its library for different instruction sets, which pass wide vectors differently.
The prelude overloads each built-in that a source calls, for the wide types alone. Clang prefers an overload that has
``enable_if`` to an otherwise equal one, so every other call resolves as it did.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from loopwright.backends.source_text import OPENCL_MOVE, OPENCL_NUMBER, called_names, opencl_vectors

_SIGNED = {1: "char", 2: "short", 4: "int", 8: "long"}
_BYTES = {f"{u}{name}": size for size, name in _SIGNED.items() for u in ("", "u")} | {"float": 4, "double": 8}
_FLOATS = ("float", "double")
_INTEGERS = tuple(kind for kind in _BYTES if kind not in _FLOATS)
_LANES = (2, 3, 4, 8, 16)

_START = """\
// This device's built-in functions are wrong on wide vectors, so these overloads call them on halves.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define LW_WIDE static inline __attribute__((overloadable, always_inline, enable_if(1, "")))
#define LW_REFUSED __attribute__((overloadable, enable_if(1, ""), unavailable("wrong on wide vectors on this driver")))
"""

# A signature is the result and then the parameters. T is the vector and S its scalar. I and U are the signed and the
# unsigned integer vector of T's size, N has int lanes, W has lanes of twice the size, and J is one int.
# A small letter is a pointer, through which a second result comes.
_FAMILIES: tuple[tuple[Iterable[str], str, str], ...] = (
    (
        _FLOATS,
        "TT",
        """acos acosh acospi asin asinh asinpi atan atanh atanpi cbrt ceil cos cosh cospi degrees erf erfc exp exp2
        exp10 expm1 fabs floor lgamma log log2 log10 log1p logb radians rint round rsqrt sign sin sinh sinpi sqrt tan
        tanh tanpi tgamma trunc""",
    ),
    (_FLOATS, "TTT", "atan2 atan2pi copysign fdim fmod hypot maxmag minmag nextafter pow powr remainder"),
    (_FLOATS, "TTT TTS", "fmax fmin"),
    (_FLOATS, "TTTT", "fma mad"),
    (_FLOATS, "TTTT TTTS", "mix"),
    (_FLOATS, "TTT TST", "step"),
    (_FLOATS, "TTTT TSST", "smoothstep"),
    (_FLOATS, "TTN", "pown rootn"),
    (_FLOATS, "TTN TTJ", "ldexp"),
    (_FLOATS, "NT", "ilogb"),
    (_FLOATS, "TU", "nan"),
    (_FLOATS, "TTt", "fract modf sincos"),
    (_FLOATS, "TTn", "frexp lgamma_r"),
    (_FLOATS, "TTTn", "remquo"),
    (_FLOATS, "IT", "isfinite isinf isnan isnormal signbit"),
    (
        _FLOATS,
        "ITT",
        "isequal isnotequal isgreater isgreaterequal isless islessequal islessgreater isordered isunordered",
    ),
    *(
        (("float",), signature, " ".join(f"half_{name} native_{name}" for name in names.split()))
        for signature, names in (
            ("TT", "cos exp exp2 exp10 log log2 log10 recip rsqrt sin sqrt tan"),
            ("TTT", "divide powr"),
        )
    ),
    (_INTEGERS, "UT", "abs"),
    (_INTEGERS, "UTT", "abs_diff"),
    (_INTEGERS, "TT", "clz popcount"),
    (_INTEGERS, "TTT", "add_sat hadd mul_hi rhadd rotate sub_sat"),
    (_INTEGERS, "TTTT", "mad_hi mad_sat"),
    (_INTEGERS[:6], "WTU", "upsample"),
    (("int", "uint"), "TTT", "mul24"),
    (("int", "uint"), "TTTT", "mad24"),
    (_BYTES, "TTT TTS", "max min"),
    (_BYTES, "TTTT TTSS", "clamp"),
    (_BYTES, "TTTT", "bitselect"),
    (_BYTES, "TTTI TTTU", "select"),
    (_SIGNED.values(), "JT", "any all"),
    (_FLOATS, "ST", "length fast_length"),
    (_FLOATS, "STT", "dot distance fast_distance"),
    (_FLOATS, "TT", "normalize fast_normalize"),
    (_FLOATS, "TTT", "cross"),
)
_SIGNATURES = {name: (kinds, forms.split()) for kinds, forms, names in _FAMILIES for name in names.split()}
_GEOMETRIC = re.compile(r"(fast_)?(length|distance|normalize)|dot|cross")
_CONVERSION = re.compile(rf"convert_({OPENCL_NUMBER})(\d+)((?:_sat)?(?:_rt[enpz])?)")


@functools.lru_cache(maxsize=64)  # A call on NumPy arrays asks each time.
def widest_vector(source: str) -> int:
    """The bytes of the widest vector in `source`, or more if it loads vectors whose type it never names."""
    return max((_size(kind, lanes) for kind, lanes in opencl_vectors(source) if lanes in _LANES), default=0)


@functools.lru_cache(maxsize=64)
def prelude(source: str, sound_bytes: int) -> str:
    """Put before `source`, it hands no built-in function a vector of over `sound_bytes`. 0 stands for no limit."""
    if not sound_bytes or source.startswith(_START) or widest_vector(source) <= sound_bytes:
        return ""
    found = (overload for name in called_names(source) for overload in _overloads(name))
    # Narrow ones first, since wider ones call them.
    lines = [line for _, nbytes, line in sorted(set(found)) if nbytes > sound_bytes]
    if not lines:
        return ""
    doubles = [line for line in lines if "double" in line]
    others = [line for line in lines if "double" not in line]
    if doubles:
        others += ["#ifdef cl_khr_fp64", "#pragma OPENCL EXTENSION cl_khr_fp64 : enable", *doubles, "#endif"]
    return _START + "\n".join(others) + "\n#endif\n"


_Overload = tuple[int, int, str]
"""Its lanes, the bytes of its widest vector, and its text."""


def _size(kind: str, lanes: int) -> int:
    return _BYTES[kind] * (4 if lanes == 3 else lanes)


def _overloads(name: str) -> Iterator[_Overload]:
    if name in _SIGNATURES:
        kinds, forms = _SIGNATURES[name]
        for kind, form, lanes in itertools.product(kinds, forms, _LANES[1:]):
            yield from _by_lane(name, form, kind, lanes)
    elif name in ("shuffle", "shuffle2"):
        yield from _shuffles(name)
    elif (match := _CONVERSION.fullmatch(name)) and int(match[2]) in _LANES:
        for lanes in _halvings(int(match[2])) if match[3] else [int(match[2])]:
            yield from _conversions(match[1], lanes, match[3])
    elif match := OPENCL_MOVE.fullmatch(name):
        for lanes in _halvings(int(match[2])):
            yield from _moves(match[1], lanes, match[3] or "")


def _halvings(lanes: int) -> list[int]:
    return [3] if lanes == 3 else [fewer for fewer in (4, 8, 16) if fewer <= lanes]


def _defined(head: str, body: str, can_halve: bool = True) -> str:
    return f"LW_WIDE {head} {{ {body} }}" if can_halve else f"LW_REFUSED {head};"


def _by_lane(name: str, form: str, kind: str, lanes: int) -> Iterator[_Overload]:
    size = _BYTES[kind]
    twice = "u" * kind.startswith("u") + _SIGNED[min(2 * size, 8)]
    vectors = {"T": kind, "I": _SIGNED[size], "U": f"u{_SIGNED[size]}", "N": "int", "W": twice}
    types = {code: f"{lane}{lanes}" for code, lane in vectors.items()} | {"S": kind, "J": "int"}
    result, codes = types[form[0]], dict(zip("abc", form[1:], strict=False))
    low, high = (
        f"{name}({', '.join(_half_of(letter, code, half) for letter, code in codes.items())})" for half in ("lo", "hi")
    )
    value = f"{low} {'|' if name == 'any' else '&'} {high}" if form[0] == "J" else f"({result})({low}, {high})"
    body, spaces = f"return {value};", [""]
    if form[-1].islower():
        pointee, spaces = vectors[form[-1].upper()], ["__global", "__local", "__private"]
        stored = f"*{[*codes][-1]} = ({pointee}{lanes})(lo, hi);"
        body = f"{pointee}{lanes // 2} lo, hi; {result} r = {value}; {stored} return r;"
    nbytes = max(_size(vectors[code], lanes) for code in form.upper() if code in vectors)
    for space in spaces:
        listed = (f"{space} {types[c.upper()]} *{x}" if c.islower() else f"{types[c]} {x}" for x, c in codes.items())
        can_halve = lanes != 3 and not _GEOMETRIC.fullmatch(name)
        yield lanes, nbytes, _defined(f"{result} {name}({', '.join(listed)})", body, can_halve)


def _half_of(parameter: str, code: str, half: str) -> str:
    return f"&{half}" if code.islower() else parameter if code in "SJ" else f"{parameter}.{half}"


def _conversions(to: str, lanes: int, mode: str) -> Iterator[_Overload]:
    result, half = f"{to}{lanes}", f"convert_{to}{lanes // 2}{mode}"
    value = f"({result})({half}(a.lo), {half}(a.hi))" if mode else f"__builtin_convertvector(a, {result})"
    for kind in _BYTES:
        head = f"{result} convert_{result}{mode}({kind}{lanes} a)"
        nbytes = max(_size(kind, lanes), _size(to, lanes))
        yield lanes, nbytes, _defined(head, f"return {value};", lanes != 3 or not mode)


def _moves(stem: str, lanes: int, mode: str) -> Iterator[_Overload]:
    is_load, is_half = "load" in stem, "half" in stem
    name, half = f"{stem}{lanes}{mode}", f"{stem}{lanes // 2}{mode}"
    kinds = _BYTES if not is_half else ("float",) if is_load else _FLOATS
    for kind, space in itertools.product(kinds, ["__global", "__local", "__private", *["__constant"] * is_load]):
        vector, pointer = f"{kind}{lanes}", f"{space} {'half' if is_half else kind} *p"
        if is_load:
            head = f"{vector} {name}(size_t n, const {pointer})"
            body = f"return ({vector})({half}(2 * n, p), {half}(2 * n + 1, p));"
        else:
            head = f"void {name}({vector} a, size_t n, {pointer})"
            body = f"{half}(a.lo, 2 * n, p); {half}(a.hi, 2 * n + 1, p);"
        yield lanes, _size(kind, lanes), _defined(head, body, lanes != 3)


def _shuffles(name: str) -> Iterator[_Overload]:
    for kind, given, lanes in itertools.product(_BYTES, (2, 4, 8, 16), (2, 4, 8, 16)):
        sources, picked = f"{kind}{given} a", f"a[m[l] % {given}]"
        if name == "shuffle2":
            sources, picked = f"{sources}, {kind}{given} b", f"m[l] & {given} ? b[m[l] % {given}] : {picked}"
        head = f"{kind}{lanes} {name}({sources}, u{_SIGNED[_BYTES[kind]]}{lanes} m)"
        body = f"{kind}{lanes} r; for (int l = 0; l < {lanes}; ++l) r[l] = {picked}; return r;"
        yield lanes, _size(kind, max(given, lanes)), _defined(head, body)
