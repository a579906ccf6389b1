"""A C99 header with the device source, the selector and the launcher. The fixed parts are the .h files beside this."""

import re
import string
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

from loopwright.backends.c_formulas import in_c
from loopwright.backends.errors import InputError
from loopwright.backends.export.outline import nbytes, outline, preface
from loopwright.backends.portfolio import Portfolio
from loopwright.backends.program import ALIGN_MACRO, Array, Scalar

_TYPES = {"bool": "signed char", "float16": "uint16_t", "float32": "float", "float64": "double"}
_USAGE = """
Use one plan from one thread at a time. Each function but the last two returns 0, or {errors}.

  {name}_plan plan;
  {name}_create(&plan, {queue});
  {name}_launch(&plan, {arguments});
  {name}_select(&plan{sizes});    the variant that would run, or -1 if none can
  {name}_destroy(&plan);

A launch enqueues its work and does not wait. A variant is built at its first launch. Link with {libraries}."""
_WORDS = {
    "opencl": {"errors": "an OpenCL error code", "queue": "queue", "libraries": "-lOpenCL"},
    "cuda": {"errors": "a CUresult", "queue": "stream", "libraries": "-lcuda -lnvrtc"},
}


def comment(lines: Iterable[str]) -> str:
    """A C comment, which no text can end early."""
    safe = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line).rstrip("\\") for line in lines]
    return "/*\n" + "".join(f" * {line}".rstrip() + "\n" for line in safe) + " */\n"


def header(portfolio: Portfolio, name: str | None = None) -> str:
    if name is None:
        name = re.sub(r"^(?![A-Za-z])", "lw_", re.sub(r"[^A-Za-z0-9]", "_", portfolio.name))
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"the name must be a C identifier that starts with a letter, not {name!r}")
    return _Header(portfolio, name).text()


def _literal(line: str) -> str:
    plain = {*(string.ascii_letters + string.digits + string.punctuation + " ")} - {*'"\\?'}
    escapes = {"\n": "\\n", '"': '\\"', "\\": "\\\\", "?": "\\?"}
    return '"' + "".join(c if c in plain else escapes.get(c) or f"\\{ord(c):03o}" for c in line) + '"'


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _Header:
    """The kernel's names all get a trailing underscore, which keeps them apart from C's macros and from ours."""

    def __init__(self, portfolio: Portfolio, name: str) -> None:
        self._portfolio, self._name = portfolio, name
        self._interface = portfolio.interface
        self._sizes = list(self._interface.size_names)
        self._outlines = [outline(variant.program, portfolio.device) for variant in portfolio.variants]

    def text(self) -> str:
        name, target, arguments = self._name, self._portfolio.device.target, self._interface.arguments
        listed = {"arguments": ", ".join(a.name for a in arguments), "sizes": "".join(f", {s}" for s in self._sizes)}
        usage = _USAGE.format(name=name, **listed, **_WORDS[target])
        scratch = max(1, *(len(each["temporaries"]) for each in self._outlines))
        values = {"name": name, "variants": len(self._outlines), "scratch": scratch, "sizes": max(1, len(self._sizes))}
        launches = [launch for variant in self._portfolio.variants for launch in variant.program.functions]
        values["arguments"] = 1 + max((len(launch.arguments) for launch in launches), default=0)

        def template(part: str) -> str:
            text = (resources.files("loopwright.backends.export") / f"{part}.h").read_text("utf-8")
            return string.Template(text).substitute(values).rstrip()

        sections = [
            comment([*preface(self._portfolio), *usage.splitlines()]) + f"\n#ifndef LW_{name}_H\n#define LW_{name}_H",
            template("common"),
            template(target),
            *map(self._source, range(len(self._outlines))),
            self._tables(),
            self._function("int", "fits", self._fits(), "const NAME_limits *limits, int variant, const long long *s"),
            self._function("void", "grid", self._grid(), "int variant, const long long *s, long long *groups"),
            self._function("int", "known", self._known(), "int units, const long long *s"),
            template("selector"),
            *map(self._run, range(len(self._outlines))),
            self._select(),
            self._launch(),
            "#endif",
        ]
        return "\n\n".join(sections) + "\n"

    def _c(self, formula: str) -> str:
        def variable(name: str) -> str:
            return f"s[{self._sizes.index(name)}]" if name in self._sizes else f"(long long) {name}_"

        return in_c(formula, self._name, variable)

    def _function(self, returns: str, name: str, body: Iterable[str], parameters: str, declared: str = "") -> str:
        """The parameters before those `declared` for the kernel are ours."""
        parameters = parameters.replace("NAME", self._name) + declared
        lines = list(body)
        used = {*re.findall(r"\w+", "\n".join(lines))}
        idle = [f"(void) {word};" for word in re.findall(r"(\w+)(?=,|$)", parameters) if word not in used]
        return "\n".join(
            [f"static inline {returns} {self._name}_{name}({parameters})", "{", *_indented(idle + lines), "}"]
        )

    def _type(self, argument: Array | Scalar) -> str:
        if isinstance(argument, Array):
            return f"{self._name}_buffer"
        if argument.dtype.startswith("complex"):
            return f"{self._name}_{argument.dtype}"
        return _TYPES.get(argument.dtype, f"{argument.dtype}_t")

    def _parameters(self) -> str:
        return "".join(f", {self._type(argument)} {argument.name}_" for argument in self._interface.arguments)

    def _source(self, number: int) -> str:
        """A string for each line, since compilers limit the length of one."""
        text = self._portfolio.variants[number].program.source.encode().decode("latin-1")
        pieces = re.findall(r"[^\n]{1,2000}\n?|\n", text)
        lines = "".join(f"  {_literal(piece)},\n" for piece in pieces)
        return f"static const char *const {self._name}_source_{number}[] = {{\n{lines}  NULL\n}};"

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
            tests = [f"{self._c(condition)} != 0" for condition in needs["conditions"]]
            tests += [f"{needs[what]} <= limits->{what}" for what in ("items", "local_bytes")]
            tests += (f"{length} <= limits->shape[{axis}]" for axis, length in enumerate(needs["shape"]))
            tests.append(f"{self._c(needs['constant_bytes'])} <= limits->constant_bytes")
            tests += ["limits->has_double"] * needs["needs_double"] + ["!limits->is_gpu"] * (not needs["suits_gpu"])
            yield f"if (variant == {number})"
            yield "  return " + "\n      && ".join(tests) + ";"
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

    def _run(self, number: int) -> str:
        name, needs = self._name, self._outlines[number]
        room = 64 + sum(len(ALIGN_MACRO) + len(array) + 8 for array in needs["aligned"])
        body = [f'char options[{room}] = "";', "int status = 0;"]
        for slot, (array, size) in enumerate(needs["temporaries"].items()):
            body.append(f"if ((status = {name}_reserve(plan, {slot}, {self._c(size)}))) return status;")
            body.append(f"{name}_buffer {array}_ = plan->scratch[{slot}];")
        body.append(
            f'if (plan->limits.is_gpu && {self._c(needs["is_narrow"])} != 0) strcat(options, " -DLW_NARROW_INDEX");'
        )
        for array, rows in needs["aligned"].items():
            bits = " | ".join([f"(long long) {array}_", *map(self._c, rows)])
            body.append(f'{name}_align(options, " -D{ALIGN_MACRO}{array}=", {bits});')
        body += [*self._launches(number, needs["launches"]), "return status;"]
        return self._function("int", f"run_{number}", body, "NAME_plan *plan, const long long *s", self._parameters())

    def _launches(self, number: int, launches: Iterable[Mapping[str, Any]]) -> Iterator[str]:
        name = self._name
        for node in launches:
            if "counter" in node:
                counter, start, stop = f"{node['counter']}_", self._c(node["start"]), self._c(node["stop"])
                yield f"for (int32_t {counter} = (int32_t) {start}; {counter} < {stop}; ++{counter}) {{"
                yield from _indented(self._launches(number, node["body"]))
            else:
                yield "{"
                groups, items = [*map(self._c, node["groups"]), "1", "1"][:3], [*node["items"], 1, 1][:3]
                arguments = "".join(f"{{sizeof {argument}_, &{argument}_}}, " for argument in node["arguments"])
                yield f"  {name}_argument arguments[] = {{{arguments}{{0, NULL}}}};"
                yield f'  {name}_step step = {{{name}_source_{number}, options, "{node["function"]}", arguments,'
                yield f"      {len(node['groups'])}, {{{', '.join(groups)}}},"
                yield f"      {{{', '.join(map(str, items))}}}, {node['local_bytes']}}};"
                yield f"  if ((status = {name}_enqueue(plan, &step))) return status;"
            yield "}"

    def _size_list(self) -> str:
        return f"const long long s[] = {{{', '.join(f'(long long) {size}_' for size in self._sizes) or '0'}}};"

    def _select(self) -> str:
        body = [self._size_list(), f"return {self._name}_choose(&plan->limits, s);"]
        sizes = "".join(f", long long {size}_" for size in self._sizes)
        return self._function("int", "select", body, "const NAME_plan *plan", sizes)

    def _launch(self) -> str:
        name = self._name
        body = [self._size_list(), f"int variant = {name}_choose(&plan->limits, s), status;"]
        for array in self._interface.arrays:
            body.append(f"if ((status = {name}_check({array.name}_, {self._c(nbytes(array))}))) return status;")
        passed = "".join(f", {argument.name}_" for argument in self._interface.arguments)
        body += (f"if (variant == {n}) return {name}_run_{n}(plan, s{passed});" for n in range(len(self._outlines)))
        body.append(f"return {name}_NO_VARIANT;")
        return self._function("int", "launch", body, "NAME_plan *plan", self._parameters())
