"""A C99 header with the device source, the selector and the launcher. The fixed parts are the .h files beside this."""

import re
import string
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from loopwright.backends.c_flags import opencl_options
from loopwright.backends.export.c_host import HostCode, indented
from loopwright.backends.export.outline import preface
from loopwright.backends.portfolio import Portfolio
from loopwright.backends.program import ALIGN_MACRO, Array, HostLoop, Launch, Program, Scalar
from loopwright.common.errors import InputError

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
    return _Header(portfolio, name).text()


def _literal(line: str) -> str:
    plain = {*(string.ascii_letters + string.digits + string.punctuation + " ")} - {*'"\\?'}
    escapes = {"\n": "\\n", '"': '\\"', "\\": "\\\\", "?": "\\?"}
    return '"' + "".join(c if c in plain else escapes.get(c) or f"\\{ord(c):03o}" for c in line) + '"'


class _Header(HostCode):
    def text(self) -> str:
        name, target = self._name, self._portfolio.device.target
        usage = _USAGE.format(name=name, **self._listed(), **_WORDS[target])
        launches = [launch for variant in self._portfolio.variants for launch in variant.program.functions]
        values = {
            "options": 64 + max(map(self._room, range(len(self._outlines)))),
            "arguments": 1 + max((len(launch.arguments) for launch in launches), default=0),
            **{part: self._template(f"{part}.h") for part in ("complex_types", "selector_basics")},
        }
        sections = [
            comment([*preface(self._portfolio), *usage.splitlines()]) + f"\n#ifndef LW_{name}_H\n#define LW_{name}_H",
            self._template("common.h", **values),
            self._template(f"{target}.h", **values),
            *map(self._source, range(len(self._outlines))),
            *self._selector(),
            *map(self._run, range(len(self._outlines))),
            self._function("int", "select", self._select("plan"), "const NAME_plan *plan", self._size_parameters()),
            self._function("int", "launch", self._launch("plan"), "NAME_plan *plan", self._parameters()),
            "#endif",
        ]
        return "\n\n".join(sections) + "\n"

    def _source(self, number: int) -> str:
        """A string for each line, since compilers limit the length of one."""
        text = self._portfolio.variants[number].program.source.encode().decode("latin-1")
        pieces = re.findall(r"[^\n]{1,2000}\n?|\n", text)
        lines = "".join(f"  {_literal(piece)},\n" for piece in pieces)
        return f"static const char *const {self._name}_source_{number}[] = {{\n{lines}  NULL\n}};"

    def _array_type(self, array: Array) -> str:
        return f"{self._name}_buffer"

    def _within_limits(self, needs: Mapping[str, Any]) -> list[str]:
        tests = [f"{needs[what]} <= limits->{what}" for what in ("items", "local_bytes")]
        tests += (f"{length} <= limits->shape[{axis}]" for axis, length in enumerate(needs["shape"]))
        tests.append(f"{self._c(needs['constant_bytes'])} <= limits->constant_bytes")
        return tests + ["limits->has_double"] * needs["needs_double"] + ["!limits->is_gpu"] * (not needs["suits_gpu"])

    def _options(self, program: Program) -> str:
        """Those that hold at all sizes."""
        if program.target == "opencl":
            return " ".join(opencl_options(program.build_options))
        if spaced := [option for option in program.build_options if " " in option]:
            raise InputError(f"a CUDA header cannot pass the build option {spaced[0]!r}, which has a space in it.")
        return "".join(f" {option}" for option in program.build_options)

    def _room(self, number: int) -> int:
        """Bytes for all the options of a variant."""
        aligned = sum(len(ALIGN_MACRO) + len(array) + 8 for array in self._outlines[number]["aligned"])
        return 64 + len(self._options(self._portfolio.variants[number].program).encode()) + aligned

    def _run(self, number: int) -> str:
        name, needs = self._name, self._outlines[number]
        program = self._portfolio.variants[number].program
        options = self._options(program).encode().decode("latin-1")
        body = [f"char options[{self._room(number)}] = {_literal(options)};", "int status = 0;"]
        for slot, (array, size) in enumerate(needs["temporaries"].items()):
            body.append(f"if ((status = {name}_reserve(plan, {slot}, {self._c(size)}))) return status;")
            body.append(f"{name}_buffer {array}_ = plan->scratch[{slot}];")
        body.append(
            f'if (plan->limits.is_gpu && {self._c(needs["is_narrow"])} != 0) strcat(options, " -DLW_NARROW_INDEX");'
        )
        for array, rows in needs["aligned"].items():
            bits = " | ".join([f"(long long) {array}_" if program.target == "cuda" else "0", *map(self._c, rows)])
            body.append(f'if (plan->limits.is_gpu) {name}_align(options, " -D{ALIGN_MACRO}{array}=", {bits});')
        body += [*self._launches(number, program.launches), "return status;"]
        return self._function("int", f"run_{number}", body, "NAME_plan *plan, const long long *s", self._parameters())

    def _launches(self, number: int, launches: Iterable[Launch | HostLoop]) -> Iterator[str]:
        name = self._name
        structs = {each.name: each for each in self._interface.arguments if isinstance(each, Scalar) and each.members}

        def passed(argument: str) -> str:
            if argument in structs:
                return f"{{{structs[argument].numpy_dtype.itemsize}, (void *) {argument}_}}, "
            return f"{{sizeof {argument}_, &{argument}_}}, "

        for node in launches:
            if isinstance(node, HostLoop):
                counter, start, stop = f"{node.counter}_", self._c(node.start), self._c(node.stop)
                yield f"for (int32_t {counter} = (int32_t) {start}; {counter} < {stop}; ++{counter}) {{"
                yield from indented(self._launches(number, node.body))
            else:
                yield "{"
                groups, items = [*map(self._c, node.groups), "1", "1"][:3], [*node.items, 1, 1][:3]
                arguments = "".join(map(passed, node.arguments))
                yield f"  {name}_argument arguments[] = {{{arguments}{{0, NULL}}}};"
                yield f'  {name}_step step = {{{name}_source_{number}, options, "{node.name}", arguments,'
                yield f"      {len(node.groups)}, {{{', '.join(groups)}}},"
                yield f"      {{{', '.join(map(str, items))}}}, {node.local_bytes}}};"
                yield f"  if ((status = {name}_enqueue(plan, &step))) return status;"
            yield "}"
