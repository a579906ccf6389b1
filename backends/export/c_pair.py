"""The native device's export: a C file with the kernels, the selector and the plan, and its header."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from loopwright.backends.c_flags import ARITHMETIC, as_directives
from loopwright.backends.export.c_header import comment
from loopwright.backends.export.c_host import HostCode, indented
from loopwright.backends.export.outline import preface
from loopwright.backends.portfolio import Portfolio
from loopwright.backends.program import C_ARGUMENTS, C_ENTRY, C_SCRATCH_BYTES, WIDEST_ACCESS, Array, Program, Scalar
from loopwright.common.dtypes import HALVES
from loopwright.common.errors import InputError

_TAKEN = ("lw", "lw_size")
"""With these prefixes, the export's functions would have the names of the kernels' helpers."""

_USAGE = """
Use one plan from one thread at a time. The first two functions return 0, or one of the codes in the header.

  {name}_plan plan;
  {name}_create(&plan, threads);    0 for OpenMP's default
  {name}_launch(&plan, {arguments});
  {name}_select(&plan{sizes});    the variant that would run, or -1 if none can
  {name}_destroy(&plan);

A launch returns when its work is done. Outputs that overlap one another are refused.
In Fortran, the plan is a type(c_ptr). It and the arrays go by reference, and numbers by value.

Build with GCC or Clang. It needs no flag but -lm. For all threads and full speed (on Arm, -mcpu=native):

  cc -c {name}.c -O2 -march=native -fopenmp {flags}
  cc main.c {name}.o -fopenmp -lm

The tuner also gives GCC --param=avoid-fma-max-bits=0, and for AVX-512 either compiler -mprefer-vector-width=512."""


def pair(portfolio: Portfolio, name: str | None = None) -> dict[str, str]:
    """The texts by suffix. The C file repeats the declarations, so it stands alone and either file can be renamed."""
    return _Pair(portfolio, name).texts()


class _Pair(HostCode):
    def texts(self) -> dict[str, str]:
        name, numbers = self._name, range(len(self._outlines))
        if name in _TAKEN:
            raise InputError(f"the generated code has functions that start with {name}_. Choose another name.")
        folders = [option for option in self._interface.build_options if option.startswith("-I")]
        usage = _USAGE.format(name=name, flags=shlex.join([*ARITHMETIC, *folders]), **self._listed())
        opening = comment([*preface(self._portfolio), *usage.splitlines()]).rstrip()
        select = f"int {name}_select(const {name}_plan *plan{self._size_parameters()})"
        launch = f"int {name}_launch({name}_plan *plan{self._parameters()})"
        complex_types = self._template("complex_types.h")
        interface = self._template("native_interface.h", select=select, launch=launch, complex_types=complex_types)
        sections = [
            opening,
            self._template("native_opening.h"),
            *map(self._variant, numbers),
            "/* Headers come after the kernels, whose variables may have the names of macros. */",
            interface,
            self._template("selector_basics.h"),
            self._template("native_plan.h"),
            *self._selector(),
            *map(self._run, numbers),
            _defined(select, ["if (!plan || !*plan) return -1;", *self._select("(*plan)")]),
            _defined(launch, [f"if (!plan || !*plan) return {name}_BAD_ARGUMENT;", *self._launch("(*plan)")]),
        ]
        return {".c": "\n\n".join(sections) + "\n", ".h": f"{opening}\n\n{interface}\n"}

    def _array_type(self, array: Array) -> str:
        return f"{'const ' * (not array.is_output)}{'void' if array.members else self._number_type(array.dtype)} *"

    def _within_limits(self, needs: Mapping[str, Any]) -> list[str]:
        return []

    def _prefix(self, number: int) -> str:
        return f"lw_{self._name}_{number}_"

    def _variant(self, number: int) -> str:
        program = self._portfolio.variants[number].program
        own = as_directives(program.build_options)
        source = "\n".join([*own, program.source.rstrip("\n"), *(line for line in own if line.startswith("#undef"))])
        macros = f"#define LW_NAME(name) {self._prefix(number)}##name\n#define LW_ENTRY static"
        return f"/* Variant {number} */\n{macros}\n\n{source}\n\n#undef LW_NAME\n#undef LW_ENTRY"

    def _run(self, number: int) -> str:
        """The struct is filled by position, since by now the names of its fields may be macros."""
        name, prefix, program = self._name, self._prefix(number), self._portfolio.variants[number].program
        body, sizes = ["int status;"], [f"(long long) plan->limits.units * {prefix}{C_SCRATCH_BYTES}"]
        for array in program.temporaries:
            lengths = "".join(f" * (double) {self._c(f'max(0, {length})')}" for length in array.shape or ())
            if lengths:  # The count of bytes must not overflow.
                body.append(f"if ({np.dtype(array.dtype).itemsize}{lengths} > 1e18) return {name}_NO_MEMORY;")
            sizes.append(self._c(self._outlines[number]["temporaries"][array.name]))
        body += (f"if ((status = {name}_reserve(plan, {n}, {size}))) return status;" for n, size in enumerate(sizes))
        structs, threads = list(_struct_copies(program)), f"{name}_threads(plan->limits.units)"
        fields = [*map(_field, program.arguments), *(f"plan->scratch[{slot}]" for slot in range(1, len(sizes)))]
        body += [
            f"{'const ' * (not structs)}{prefix}{C_ARGUMENTS} arguments = {{",
            f"  {', '.join([*fields, 'plan->scratch[0]', threads])}",
            "};",
            *structs,
            f"{prefix}{C_ENTRY}(&arguments);",
            "return 0;",
        ]
        return self._function("int", f"run_{number}", body, "NAME_plan plan, const long long *s", self._parameters())


def _field(argument: Array | Scalar) -> str:
    name = f"{argument.name}_"
    if isinstance(argument, Array):
        return f"({'const ' * (not argument.is_output)}void *) {name}"
    if argument.members:
        return "{0}"
    return f"{{{name}.re, {name}.im}}" if argument.dtype.startswith("complex") else name


def _struct_copies(program: Program) -> Iterator[str]:
    """A struct that the kernel takes by value comes by its address, and is copied to its place among the arguments."""
    end = 0
    for each in program.arguments:
        size, alignment = (8, 8) if isinstance(each, Array) else (each.numpy_dtype.itemsize, each.alignment)
        size, alignment = (4, 4) if isinstance(each, Scalar) and each.dtype in HALVES else (size, alignment)
        start = end + -end % min(alignment, WIDEST_ACCESS)
        end = start + size
        if isinstance(each, Scalar) and each.members:
            yield f"__builtin_memcpy((char *) &arguments + {start}, {each.name}_, {size});"


def _defined(signature: str, body: Iterable[str]) -> str:
    return "\n".join([signature, "{", *indented(body), "}"])
