"""A kernel's names, made safe in every target language."""

import functools
import re

C_KEYWORD = re.compile(
    r"""auto|break|case|char|const|continue|default|do|double|else|enum|extern|float|for|goto|if|inline|int|long
    |register|restrict|return|short|signed|sizeof|static|struct|switch|typedef|union|unsigned|void|volatile|while""",
    re.VERBOSE,
)

_RESERVED = re.compile(
    C_KEYWORD.pattern
    + r"""|(u?(char|short|int|long)|float|double|half|bool)(2|3|4|8|16)?|(lw_|LW_|__|get_|convert_|vload|vstore).*
    |true|false|size_t|complex|imaginary|quad
    |global|local|constant|private|generic|kernel|pipe|uniform|read_only|write_only|read_write|barrier|select|any|all
    |class|new|delete|this|template|typename|namespace|operator|public|protected|friend|virtual|using|try|catch|throw
    |and|or|not|xor|asm|explicit|export|mutable|threadIdx|blockIdx|blockDim|gridDim|warpSize|NAN|INFINITY|NULL|linux|unix
    |f?(min|max|abs)f?|(a?(sin|cos|tan)h?|atan2|exp|log|log10|r?sqrt|pow|floor|ceil|erfc?|hypot|copysign|fma)f?
    |(cbrt|exp(2|10|m1)|log(2|1p)|[lt]gamma|rint|round|trunc|fdim|fmod)f?
    |isnan|clamp|alignas|alignof|constexpr|decltype|noexcept|nullptr|typeid|typeof|concept|requires|compl|bitand|bitor
    |(and|or|not|xor)_eq|thread_local|static_assert|\w+_cast|wchar_t|atomic[A-Z_].*|errno|EOF|std(in|out|err)|unroll
    |(u?int(ptr|\d+)|ptrdiff|image[123]d\w*|sampler|event|clk_event|queue|ndrange|reserve_id|char\d+|c(float|double))_t
    |as_(u?(char|short|int|long)|float|double)\d*|atom(ic)?_(add|cmpxchg)|vec_step|const(eval|init)|co_(await|return|yield)
    |u_.*_|i386""",
    re.VERBOSE,
)

_MACROS = re.compile(
    r"""_[A-Z].*|cl(es)?_(khr|ext|amd|arm|nv|intel|clang|apple|APPLE|img|qcom|pocl|mem)_\w+
    |M_(E|PI|PI_[24]|[12]_PI|2_SQRTPI|SQRT2|SQRT1_2|LN2|LN10|LOG2E|LOG10E)(_[FH]|[fl]|f\d+x?)?
    |(FP|FLT\d*|L?DBL|HALF|CLK?|POCL|LLVM|CLANG|SPIR|IMG|HUGE|ATOMIC|MATH|SEEK|EXIT|CUDA|CUDART|NV)_[A-Z0-9_]+
    |[A-Z][A-Z0-9_]{2,}_(MAX|MIN|BIT|WIDTH|DIG|ENDIAN)|MAX_(WORK_DIM|KERNEL_\w+|CANON|INPUT)
    |MAXFLOAT|INTTYPE|BUFSIZ|BYTE_ORDER|PIPE_BUF|SNAN[FL]?|L_(ctermid|tmpnam)|P_tmpdir|math_errhandling""",
    re.VERBOSE,
)
"""Those of the standard headers and of OpenCL's drivers."""

_FUNCTIONS = re.compile(
    r"""dot|cross|distance|length|normalize|degrees|radians|mix|(smooth)?step|sign|signbit|shuffle2?|rotate|upsample|clz|ctz
    |popcount|r?hadd|(add|sub|mad)_sat|mad|(mad|mul)(24|_hi)|abs_diff|bitselect|prefetch|printf|nan|fract|frexp|ldexp|modf
    |i?logb|(max|min)mag|nextafter|pow[nr]|rootn|remainder|remquo|sincos|a?(sin|cos|tan|tan2)pi|lgamma_r|is[a-z]+
    |(fast|native|half|atom|atomic|read|write|async|wait|work_group|sub_group|mem|to)_\w+""",
    re.VERBOSE,
)
"""More of OpenCL's. A variable hides them, unless it stands at file scope."""


@functools.lru_cache(maxsize=4096)
def identifier(name: str) -> str:
    """A kernel's own name for something, made safe in every target language."""
    is_ours = re.fullmatch(r"lw_(item|group)\d", name)
    return name if is_ours or not (_RESERVED.fullmatch(name) or _MACROS.fullmatch(name)) else f"u_{name}_"


def file_scope_identifier(name: str) -> str:
    return f"u_{name}_" if _FUNCTIONS.fullmatch(name) else identifier(name)
