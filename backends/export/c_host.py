"""What all exported C has in common: its names and types, the selector, and the steps of a launch."""

import itertools
import re
import string
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from loopwright.backends.c_formulas import in_c
from loopwright.backends.export.outline import nbytes, outline, solid_bytes
from loopwright.backends.portfolio import Portfolio
from loopwright.backends.program import Array, Scalar
from loopwright.backends.sizes import names
from loopwright.common.dtypes import HALVES, number_kind
from loopwright.common.errors import InputError

_TYPES = {"bool": "signed char", **dict.fromkeys(HALVES, "uint16_t"), "float32": "float", "float64": "double"}


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class HostCode(ABC):
    """The kernel's names all get a trailing underscore, which keeps them apart from C's macros and from ours.

    A target's text defines NAME_limits, NAME_check, NAME_overlap, NAME_set_aside, NAME_NO_VARIANT, NAME_BAD_ARGUMENT
    and, for each variant, NAME_run_N.
    """

    def __init__(self, portfolio: Portfolio, name: str | None) -> None:
        if name is None:
            name = re.sub(r"^(?![A-Za-z])", "lw_", re.sub(r"[^A-Za-z0-9]", "_", portfolio.name))
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise InputError(f"the name must be a C identifier that starts with a letter, not {name!r}")
        self._portfolio, self._name = portfolio, name
        self._interface = portfolio.interface
        self._sizes = list(self._interface.size_names)
        self._outlines = [outline(variant.program, portfolio.device) for variant in portfolio.variants]
        inputs = sum(not array.is_output for array in self._interface.arrays)
        self._slots = 1 + max(len(each["temporaries"]) for each in self._outlines) + inputs
        """Of scratch memory: one for the threads' own, then the temporaries, and last a copy of each input."""

    @abstractmethod
    def _array_type(self, array: Array) -> str: ...

    @abstractmethod
    def _within_limits(self, needs: Mapping[str, Any]) -> list[str]:
        """The tests of `limits` that a variant with this outline must pass."""

    def _c(self, formula: str, spelt: Mapping[str, str] | None = None) -> str:
        def variable(name: str) -> str:
            if spelt and name in spelt:
                return spelt[name]
            return f"s[{self._sizes.index(name)}]" if name in self._sizes else f"(long long) {name}_"

        return in_c(formula, self._name, variable)

    def _template(self, file: str, **values: Any) -> str:
        text = (resources.files("loopwright.backends.export") / file).read_text("utf-8")
        values |= {"name": self._name, "variants": len(self._outlines), "sizes": max(1, len(self._sizes))}
        values["slots"] = self._slots
        return string.Template(text).substitute(values).rstrip()

    def _listed(self) -> dict[str, str]:
        """What the calls in a comment pass."""
        arguments = ", ".join(argument.name for argument in self._interface.arguments)
        return {"arguments": arguments, "sizes": "".join(f", {size}" for size in self._sizes)}

    def _function(self, returns: str, name: str, body: Iterable[str], parameters: str, declared: str = "") -> str:
        """The parameters before those `declared` for the kernel are ours."""
        parameters = parameters.replace("NAME", self._name) + declared
        lines = list(body)
        used = {*re.findall(r"\w+", "\n".join(lines))}
        idle = [f"(void) {word};" for word in re.findall(r"(\w+)(?=,|$)", parameters) if word not in used]
        return "\n".join(
            [f"static inline {returns} {self._name}_{name}({parameters})", "{", *indented(idle + lines), "}"]
        )

    def _number_type(self, dtype: str) -> str:
        return f"{self._name}_{dtype}" if dtype.startswith("complex") else _TYPES.get(dtype, f"{dtype}_t")

    def _type(self, argument: Array | Scalar) -> str:
        if isinstance(argument, Array):
            return self._array_type(argument)
        if argument.dtype in HALVES and self._interface.target != "cuda":
            return "float"
        return "const void *" if argument.members else self._number_type(argument.dtype)

    def _parameters(self) -> str:
        declared = (f", {self._type(argument)} {argument.name}_" for argument in self._interface.arguments)
        return "".join(declared).replace("* ", "*")

    def _size_parameters(self) -> str:
        return "".join(f", long long {size}_" for size in self._sizes)

    def _selector(self) -> list[str]:
        """Defines NAME_choose. It needs selector_basics.h."""
        return [
            self._tables(),
            self._function("int", "fits", self._fits(), "const NAME_limits *limits, int variant, const long long *s"),
            self._function("void", "grid", self._grid(), "int variant, const long long *s, long long *groups"),
            self._function("int", "known", self._known(), "int units, const long long *s"),
            self._template("selector.h"),
        ]

    def _tables(self) -> str:
        """All trees in one table, after an empty leaf, since C has no empty arrays."""
        count = len(self._outlines)
        nodes, speeds, roots = [(-1, 0, 0, 0)], [[0] * count], [0]
        for tree in self._portfolio.selector["trees"]:
            roots.append(root := len(nodes))
            for node in tree:
                if "speeds" in node:
                    nodes.append((-1, 0, len(speeds), 0))
                    speeds.append(node["speeds"])
                else:
                    size = self._sizes.index(node["size"])
                    nodes.append((size, node["at_most"], root + node["then"], root + node["else"]))

        def table(declaration: str, rows: Sequence[Any]) -> str:
            cells = (str(row) if isinstance(row, int) else f"{{{','.join(map(str, row))}}}" for row in rows)
            text = textwrap.fill(", ".join(cells), 118, break_on_hyphens=False, break_long_words=False)
            return f"static const {declaration} = {{\n{textwrap.indent(text, '  ')}\n}};"

        name = self._name
        return "\n".join(
            [
                table(f"{name}_node {name}_nodes[]", nodes),
                table(f"int {name}_speeds[][{count}]", speeds),
                table(f"int {name}_roots[]", roots),
            ]
        )

    def _fits(self) -> Iterator[str]:
        for number, needs in enumerate(self._outlines):
            tests = [f"{self._c(condition)} != 0" for condition in needs["conditions"]] + self._within_limits(needs)
            yield f"if (variant == {number})"
            yield "  return " + "\n      && ".join(tests or ["1"]) + ";"
        yield "return 0;"

    def _grid(self) -> Iterator[str]:
        for number, grid in enumerate(self._portfolio.selector["grids"]):
            for axis, count in enumerate(grid):
                yield f"if (variant == {number}) groups[{axis}] = {self._c(count)};"

    def _known(self) -> Iterator[str]:
        selector = self._portfolio.selector
        for known in selector["known"]:
            tests = [f" && {self._c(name)} == {value}LL" for name, value in sorted(known["sizes"].items())]
            yield f"if (units == {selector['units']}{''.join(tests)}) return {known['variant']};"
        yield "return -1;"

    def _size_list(self) -> str:
        return f"const long long s[] = {{{', '.join(f'(long long) {size}_' for size in self._sizes) or '0'}}};"

    def _select(self, plan: str) -> list[str]:
        """The body of NAME_select. `plan` points at what holds the limits."""
        return [self._size_list(), f"return {self._name}_choose(&{plan}->limits, s);"]

    def _keep_apart(self, plan: str) -> Iterator[str]:
        """As in `Caller`, outputs that overlap are refused, and an input that overlaps an output is read from a copy.

        Only ranges of bytes are compared. Outputs with gaps may interleave, so of those only the first elements count.
        """
        name, arrays = self._name, self._interface.arrays
        outputs, inputs = ([array for array in arrays if array.is_output == role] for role in (True, False))

        def overlap(measure: Callable[[Array], str], *pair: Array) -> str:
            return f"{name}_overlap({', '.join(f'{array.name}_, {self._c(measure(array))}' for array in pair)})"

        for pair in itertools.combinations(outputs, 2):
            yield f"if ({overlap(solid_bytes, *pair)}) return {name}_BAD_ARGUMENT;"
        for slot, array in enumerate(inputs if outputs else (), self._slots - len(inputs)):
            size = self._c(nbytes(array))
            yield f"if ({' || '.join(overlap(nbytes, array, output) for output in outputs)}) {{"
            yield f"  if ((status = {name}_set_aside({plan}, {slot}, {array.name}_, {size}))) return status;"
            yield f"  {array.name}_ = {plan}->scratch[{slot}];"
            yield "}"

    def _assumed(self) -> Iterator[str]:
        """As `sizes.broken_assumption`, for the numbers. A launcher does not look into arrays."""
        scalars = {each.name: each for each in self._interface.arguments if isinstance(each, Scalar)}
        programs = (variant.program for variant in self._portfolio.variants)
        for assumption in dict.fromkeys(each for program in programs for each in program.value_assumptions):
            if not (used := names(assumption)) <= scalars.keys():
                continue
            reals = sorted(name for name in used if number_kind(scalars[name].numpy_dtype) in "fc")
            if odd := [name for name in reals if self._type(scalars[name]) not in ("float", "double")]:
                raise InputError(f"exported C cannot check what is assumed of {odd[0]!r}: it is no float or double.")
            sides = [[f"{self._name}_whole({name}_, {is_up})" for is_up in (0, 1)] for name in reals]
            tests = (self._c(assumption, dict(zip(reals, each, strict=True))) for each in itertools.product(*sides))
            is_nan = "".join(f"{name}_ != {name}_ || " for name in reals)
            yield f"if ({is_nan}!({' || '.join(tests)})) return {self._name}_NO_VARIANT;"

    def _launch(self, plan: str) -> list[str]:
        name = self._name
        body = [self._size_list(), f"int variant = {name}_choose(&{plan}->limits, s), status;"]
        for array in self._interface.arrays:
            body.append(f"if ((status = {name}_check({array.name}_, {self._c(nbytes(array))}))) return status;")
        body += [f"if (variant < 0) return {name}_NO_VARIANT;", *self._assumed(), *self._keep_apart(plan)]
        passed = "".join(f", {argument.name}_" for argument in self._interface.arguments)
        body += (f"if (variant == {n}) return {name}_run_{n}({plan}, s{passed});" for n in range(len(self._outlines)))
        return [*body, f"return {name}_NO_VARIANT;"]
