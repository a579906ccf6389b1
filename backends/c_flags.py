"""The compilers' options. Exported modules carry a copy."""

import platform
import shlex
from collections.abc import Container, Iterable, Sequence

from loopwright.backends.device import Target
from loopwright.common.errors import BuildError

ARITHMETIC = (
    *("-fwrapv", "-fno-strict-aliasing", "-fno-fast-math"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
)
"""GCC and Clang both take these on every CPU."""

_UNSAFE = ("-Ofast", "-ffast-math", "-funsafe-math-optimizations", "-ffinite-math-only", "-mdaz-ftz")

PREPROCESSOR_OPTIONS = ("-D", "-U", "-I")
_PERMISSIONS = (
    *("-cl-mad-enable", "-cl-no-signed-zeros", "-cl-unsafe-math-optimizations", "-cl-finite-math-only"),
    *("-cl-fast-relaxed-math", "-cl-denorms-are-zero", "-cl-strict-aliasing", "-cl-uniform-work-group-size"),
    *("-w", "-Werror"),
)
"""Options that a compiler is free to pass over."""


def options_for(target: Target, options: str | Sequence[str] | None) -> tuple[str, ...]:
    """A kernel's `build_options`, which are OpenCL's, for `target`. There, each of the results is one word."""
    if not isinstance(options, str | None) and not all(isinstance(option, str) for option in options):
        raise BuildError(f"build_options must be strings, not {options!r}")
    try:
        listed = shlex.split(options) if isinstance(options, str) else list(options or ())
        if target == "opencl":
            return tuple(listed)
        words = iter(shlex.split(" ".join(listed)))  # As an OpenCL driver gets them, and takes them apart.
    except ValueError as error:
        raise BuildError(f"build_options {options!r} cannot be read: {error}") from None
    kept = []
    for word in words:
        if word in PREPROCESSOR_OPTIONS and (word := word + next(words, "")) in PREPROCESSOR_OPTIONS:
            raise BuildError(f"the build option {word} has no value")
        if word.startswith(PREPROCESSOR_OPTIONS):
            kept.append(word)
        elif word not in _PERMISSIONS:
            raise BuildError(
                f"the build option {word} is for OpenCL, and has no equal in {target} code. "
                "Remove it, or use an OpenCL device."
            )
    return tuple(kept)


def opencl_options(own: Sequence[str] = ()) -> tuple[str, ...]:
    """Without a version PoCL reads the much longer headers of OpenCL C 3.0, for every candidate."""
    return ("-w", *["-cl-std=CL1.2"] * all("-cl-std=" not in option for option in own), *own)


def as_directives(options: Iterable[str]) -> list[str]:
    """The lines of source that do what ``-D`` and ``-U`` do among the options for C or CUDA."""
    lines = []
    for option in options:
        name, is_set, value = option[2:].partition("\n")[0].partition("=")
        if option.startswith(("-D", "-U")):
            lines.append(f"#undef {name.partition('(')[0]}")
        if option.startswith("-D"):
            lines.append(f"#define {name} {value if is_set else 1}")
    return lines


def without_unsafe(command: Iterable[str]) -> list[str]:
    """Those options change results, and some make the whole process flush denormals once a library is loaded."""
    return [word for word in command if word not in _UNSAFE]


def for_this_cpu(command: list[str]) -> list[str]:
    """The command with the flag that lets it use all of this CPU, unless it has its own."""
    if any(word.startswith(("-march=", "-mcpu=")) for word in command):
        return command
    return [*command, "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]


def library_flags(macros: Container[str]) -> list[tuple[str, ...]]:
    """For a shared library, given the macros that the compiler defines: one choice for each way to get OpenMP."""
    flags = ["-O2", "-w", "-fPIC", "-shared", "-pipe", *ARITHMETIC]
    flags += ["-mprefer-vector-width=512"] * ("__AVX512F__" in macros)
    if "__clang__" in macros:
        # Recipes say what to unroll. Left to itself it unrolls every tile's loop again, in twice the time.
        flags += ["-mllvm", "-unroll-runtime=false", "-mllvm", "-unroll-allow-partial=false"]
        # GNU's runtime is PyTorch's too. LLVM's would be a second pool, whose threads spin for 0.2 s after each call.
        return [(*flags, "-DLW_GNU_OPENMP", "-l:libgomp.so.1"), (*flags, "-fopenmp")]
    # GCC's tuning for some CPUs takes multiply-adds apart in sums, and splits unaligned vectors in two.
    flags += ["-ftree-vectorize", "--param=avoid-fma-max-bits=0"]
    flags += ["-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"] * ("__AVX__" in macros)
    flags += ["-fno-delete-null-pointer-checks"]  # Its loop optimiser may count an address from null.
    flags += ["-mno-red-zone"] * ("__x86_64__" in macros)  # GCC 12 can misalign an array there, and then crash on it.
    return [(*flags, "-fopenmp")]
