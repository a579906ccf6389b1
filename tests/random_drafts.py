"""A kernel that is being drawn: its names, its arguments and their values."""

import dataclasses
import keyword
import random
import re

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.symbolic import SubstitutionMapper, TypeCast
from random_expressions import Expressions, Value, promoted

AWKWARD = """int float double long char unsigned register restrict auto static const void return while switch inline
    kernel local global private constant half uint float4 size_t bool new class this template namespace operator
    threadIdx blockIdx warpSize main index select dot length y0 j1 gamma signal errno linux unix NULL EOF I M_PI
    INT_MAX FLT_MAX CLK_LOCAL_MEM_FENCE lid gid lw_run lw_index LW_NARROW_INDEX acc sqrtf memcpy""".split()  # noqa: SIM905
LANGUAGE = {"lang_version": (2018, 2)}


@dataclasses.dataclass
class Drawn:
    unit: lp.TranslationUnit
    values: dict
    """The arguments. Outputs are among them if the kernel may leave some of their elements alone."""
    errors: dict
    """For each output, how far rounding may move it."""
    features: list
    needs_opencl: bool
    """Whether loopy's C target cannot run it."""
    names: list
    """In the order in which they were made."""


class Draft:
    """A kernel being drawn. With `is_plain` it has the same meaning, in the names and the state that suit loopy."""

    def __init__(self, seed, is_plain, draw_parts):
        self.rng, self.is_plain, own = random.Random(seed), is_plain, random.Random(-1 - seed)
        self.data, self.pair_dtype = np.random.default_rng(seed), None
        self.awkward = own.sample(AWKWARD, 12) if own.random() < 0.3 else []
        self.state = own.choice([None] * 6 + ["preprocessed", "linearised"])
        if self.state:  # loopy's own inference would take these for numbers.
            self.awkward = [name for name in self.awkward if not name.startswith(("M_", "INT_", "FLT_"))]
        self.features = ["awkward names"] * bool(self.awkward) + [self.state] * bool(self.state)
        self.names, self.values, self.errors, self.known = [], {}, {}, {}
        self.domains, self.lines, self.raw, self.args, self.callees, self.edits, self.options = (
            [],
            [],
            [],
            [],
            [],
            [],
            {},
        )
        self.parts = draw_parts(self.rng)
        self.n = self.size("n", [1, 2, 5, 8, 11, 19])
        self.i = self.loop("i", self.n)
        self.expressions = Expressions(self.rng, self.leaf)

    def name(self, stem):
        name = f"{stem}{len(self.names)}"
        if self.awkward and not self.is_plain and len(self.names) % 3 != 2:
            chosen = self.awkward.pop()
            name = name if keyword.iskeyword(chosen) and stem in ("n", "m", "s") else chosen  # Sizes are Python's too.
        self.names.append(name)
        return name

    def size(self, stem, choices):
        return self.scalar(np.int32(self.rng.choice(choices)), stem)

    def scalar(self, value, stem="s"):
        self.values[name := self.name(stem)] = value
        self.args.append(lp.ValueArg(name, value.dtype))
        return name

    def loop(self, stem, stop, start=0):
        self.domains.append(f"{{[{(name := self.name(stem))}]: {start} <= {name} < {stop}}}")
        return name

    def numbers(self, dtype, shape, kind="any"):
        dtype, shape = np.dtype(dtype), tuple(int(self.values.get(length, length)) for length in shape)
        if dtype.kind == "c":
            return (self.numbers("f8", shape, kind) + 1j * self.numbers("f8", shape, kind)).astype(dtype)
        most = {"count": 3, "few": 2, "flags": 1}.get(kind, 16 if dtype.kind == "f" else 100)
        drawn = self.data.integers(kind in ("positive", "nonzero"), most + 1, shape)
        if kind in ("any", "nonzero", "few") and dtype.kind != "u":
            drawn = drawn * self.data.choice([-1, 1], shape)
        return np.asarray(drawn / 4 if dtype.kind == "f" else drawn).astype(dtype)

    def array(self, dtype, shape, kind="any", is_laid_out=True, **options):
        """An input, in one of several layouts."""
        name, values = self.name("a"), self.numbers(dtype, shape, kind)
        layout = self.rng.choice(["C", "C", "Fortran order", "automatic strides", "offset"])
        if is_laid_out and not options and len(shape) > 1 and layout != "C":
            self.features.append(layout)
            if layout == "Fortran order":
                values, options = np.asfortranarray(values), {"order": "F"}
            elif layout == "offset":
                options = {"offset": lp.auto}
            else:
                wider = np.zeros([2 * length for length in values.shape], dtype, order=self.rng.choice("CF"))
                (view := wider[tuple(slice(None, None, 2) for _ in shape)])[...] = values
                values, options = view, {"dim_tags": ",".join(["stride:auto"] * len(shape))}
        self.values[name] = values
        self.args.append(lp.GlobalArg(name, dtype, shape=shape, **options))
        return name

    def output(self, dtype, shape=None, error=0.0, is_passed=False, **options):
        name, shape = self.name("out"), (self.n,) if shape is None else shape
        self.errors[name] = error
        if is_passed:
            self.values[name] = self.numbers(dtype, shape)
        self.args.append(lp.GlobalArg(name, dtype, shape=shape, is_output=True, **{"is_input": is_passed, **options}))
        return name

    def leaf(self, dtype, kind):
        """An element of an input, a scalar or the counter."""
        dtype, rng = np.dtype(dtype), self.rng
        if dtype == np.int32 and kind == "any" and rng.random() < 0.15:
            return Value(rng.choice([self.i, self.n]), dtype, 0, 19)
        if (dtype, kind) not in self.known or rng.random() < 0.15:
            if rng.random() < 0.2:
                text = self.scalar(self.numbers(dtype, (), kind)[()])
            else:
                text = f"{(name := self.array(dtype, (self.n,), kind))}[{self.i}]"
            high = {"f": 4, "c": 6}.get(dtype.kind, 3 if kind == "count" else 100)
            low = -high if kind in ("any", "nonzero") and dtype.kind != "u" else 0
            if "[" in text and kind == "any" and dtype.kind in "iu" and rng.random() < 0.25:
                limits = np.iinfo(dtype)
                low, high = limits.min // (1 + (dtype.itemsize > 2)), limits.max // (1 + (dtype.kind == "i"))
                self.values[name] = self.data.integers(low, high, self.values[self.n], dtype, endpoint=True)
            self.known[dtype, kind] = Value(text, promoted(dtype), low, high, 2 * (dtype.kind in "fc"))
        return self.known[dtype, kind]

    def exact(self, dtype):
        """A small value that no rounding touches."""
        while (value := self.expressions.of_type(dtype, 1)).error or value.size * 2**value.bits > 2**12:
            pass
        return value.text

    def say(self, *lines):
        """Statements inside the loop `i`, which run in this order."""
        self.lines += lines

    def edit(self, transform, *arguments, **options):
        """Transform the entry point, and none of its callees."""
        self.edits.append(lambda unit: unit.with_kernel(transform(unit["drawn"], *arguments, **options)))

    def finish(self, needs_opencl):
        body = "\n".join([f"for {self.i}", *self.lines, "end"]) if self.lines else []
        used = set(re.findall(r"\w+", " ".join([*self.lines, *self.domains, *map(str, self.raw)])))
        args = [arg for arg in self.args if arg.name in used or getattr(arg, "is_output", False)]
        options = {"seq_dependencies": True, "silenced_warnings": ["*"], **LANGUAGE, **self.options}
        unit = lp.make_kernel(self.domains, [body, *self.raw] if body else self.raw, args, name="drawn", **options)
        unit = _with_casts(unit)
        unit = lp.merge([unit, *self.callees]) if self.callees else unit
        for edit in self.edits:
            unit = edit(unit)
        if self.state and not self.is_plain and unit.state < lp.KernelState.PREPROCESSED:
            unit = lp.preprocess_kernel(unit)
            unit = lp.linearize(unit) if self.state == "linearised" else unit
        values = {name: value for name, value in self.values.items() if name in {arg.name for arg in args}}
        return Drawn(unit, values, self.errors, list(dict.fromkeys(self.features)), needs_opencl, self.names)


def _with_casts(unit):
    """loopy's parser has no spelling for a cast, and takes `min` and `max` for reductions."""

    def change(expr):
        name = getattr(getattr(expr, "function", None), "name", "")
        if name.startswith("two_"):
            return p.Variable(name[4:])(*map(mapper, expr.parameters))
        return TypeCast(np.dtype(name[5:]), mapper(expr.parameters[0])) if name.startswith("cast_") else None

    class Mapper(SubstitutionMapper):
        def map_call(self, expr):
            return super().map_call(expr) if (changed := change(expr)) is None else changed

    knl, mapper = unit.default_entrypoint, Mapper(lambda expr: None)
    return unit.with_kernel(knl.copy(instructions=[i.with_transformed_expressions(mapper) for i in knl.instructions]))
