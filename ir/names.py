"""A kernel's names, made safe in every target language."""

import re

_RESERVED = re.compile(
    r"""(u?(char|short|int|long)|float|double|half|bool)(2|3|4|8|16)?|(lw_|LW_|__|get_|convert_|vload|vstore).*
    |auto|break|case|const|continue|default|do|else|enum|extern|for|goto|if|inline|register|restrict|return|signed
    |sizeof|static|struct|switch|typedef|union|unsigned|void|volatile|while|true|false|size_t|complex|imaginary|quad
    |global|local|constant|private|generic|kernel|pipe|uniform|read_only|write_only|read_write|barrier|select|any|all
    |class|new|delete|this|template|typename|namespace|operator|public|protected|friend|virtual|using|try|catch|throw
    |and|or|not|xor|asm|explicit|export|mutable|threadIdx|blockIdx|blockDim|gridDim|warpSize|NAN|INFINITY|NULL|linux|unix
    |f?(min|max|abs)f?|(a?(sin|cos|tan)h?|atan2|exp|log|log10|r?sqrt|pow|floor|ceil|erfc?|hypot|copysign|fma)f?
    |(cbrt|exp(2|10|m1)|log(2|1p)|[lt]gamma|rint|round|trunc|fdim|fmod)f?
    |isnan|clamp|alignas|alignof|constexpr|decltype|noexcept|nullptr|typeid|typeof|concept|requires|compl|bitand|bitor
    |(and|or|not|xor)_eq|thread_local|static_assert|\w+_cast|wchar_t|atomic[A-Z_].*|errno|EOF|std(in|out|err)|unroll""",
    re.VERBOSE,
)


def identifier(name: str) -> str:
    """A kernel's own name for something, made safe in every target language."""
    return name if name.startswith(("lw_item", "lw_group")) or not _RESERVED.fullmatch(name) else f"u_{name}_"
