"""Random chains of nests through temporaries, and draws for the steps that fuse them."""

import loopy as lp
import numpy as np
from random_data import SQUARE, Sample
from random_steps import KERNELS, drawn

from loopwright.ir.statements import all_loops

_ROOM = 10
"""Arrays are this much longer than the sizes, which leaves room for the stencils' margins."""


class _Chain:
    """Each array has a margin at either end of each axis, within which it may be read."""

    def __init__(self, rng):
        self.rng, self.rank, self.sizes = rng, rng.choice([1, 2, 2]), rng.choice([[], ["n"], ["n"]])
        self.length = f"n + {_ROOM}" if self.sizes else str(rng.choice([11, 14, 19]))
        self.family = rng.choice(["float", "float", "integer"])
        self.kinds = ["f4", "f8"] if self.family == "float" else ["i1", "u1", "i2", "i4", "u4", "i8"]
        self.kinds = rng.choice([self.kinds, [rng.choice(self.kinds)]])
        self.names = ["p", "q", "w", "z"] if self.rank == 2 else ["x", "v", "y", "u"]
        self.dtypes = {name: np.dtype(rng.choice(self.kinds)) for name in self.names} | {"idx": np.dtype("i4")}
        self.margins = {name: [(0, 0)] * self.rank for name in self.names[:2]}
        self.temporaries = {"f": lp.TemporaryVariable("f", rng.choice(self.kinds), ())}
        self.domains, self.lines, self.orders, self.around, self.last = [], [], [], [], self.names[0]

    def chance(self, share):
        return self.rng.random() < share

    def loop(self, stem, low, high):
        name = f"{stem}{len(self.domains)}"
        self.domains.append(f"{{[{name}]: {low} <= {name} < {high}}}")
        return name

    def nest(self, margins, body, fixed=None):
        """`body` gives lines for the subscripts. The axis `fixed` has no loop, but stays just below its margin."""
        at = [
            str(low - 1) if axis == fixed else self.loop("ij"[axis], low, f"{self.length} - {high}")
            for axis, (low, high) in enumerate(margins)
        ]
        loops = [name for axis, name in enumerate(at) if axis != fixed][:: self.rng.choice([1, 1, 1, -1])]
        self.orders.append([*self.around, *loops])
        self.lines += [*(f"for {name}" for name in loops), *body(at), *["end"] * len(loops)]

    def term(self, margins):
        """A function of the subscripts. It widens `margins` so that it reads only what has been set."""
        rng = self.rng
        source = self.last if self.chance(0.7) else rng.choice(sorted(self.margins))
        kind = rng.choices(["point", "shift", "window", "guarded", "turned", "row", "gather"], [5, 8, 2, 2, 1, 1, 1])[0]
        own, axis = self.margins[source], rng.randrange(self.rank)
        shifts = [rng.randint(-1, 1) * (kind == "shift") for _ in own]
        reach = [(low - shift, high + shift) for (low, high), shift in zip(own, shifts, strict=True)]
        if kind == "window":
            reach[axis] = own[axis][0], own[axis][1] + 1
        for at, ends in enumerate(reach[:: -1 if kind == "turned" else 1]):
            margins[at] = tuple(map(max, margins[at], ends))

        def text(at):
            def element(change=None):
                index = [f"{name} + {shift}" for name, shift in zip(at, shifts, strict=True)]
                index[axis] = change or index[axis]
                return f"{source}[{', '.join(index[:: -1 if kind == 'turned' else 1])}]"

            if kind == "window":
                return f"sum({(k := self.loop('k', 0, 2))}, {element(f'{at[axis]} + {k}')})"
            if kind == "row":
                return f"sum({(k := self.loop('k', own[axis][0], f'{self.length} - {own[axis][1]}'))}, {element(k)})"
            if kind == "guarded":
                return f"({element(f'{at[axis]} - 1')} if {at[axis]} > {own[axis][0]} else 1)"
            return element(f"idx[{at[axis]}] + {own[axis][0]}") if kind == "gather" else element()

        return text

    def stage(self, target):
        rng, margins = self.rng, [(0, 0)] * self.rank
        first, second = self.term(margins), self.term(margins)
        form = rng.choice(["{t} = {a} + {b}"] * 3 + ["{t} = {a} - 2*{b} + {i}", "f = {a}\n{t} = f + {b}"])
        form = rng.choice([form] * 5 + ["{t} = {a}\n{t} = {t} - {b}", "if {a} > 0\n{t} = {b}\nelse\n{t} = 3\nend"])
        form = form.replace("if {a}", "f = {a}\nif f")

        def element(at):
            return f"{target}[{', '.join(at)}]"

        self.nest(margins, lambda at: [form.format(t=element(at), a=first(at), b=second(at), i=at[-1])])
        if self.chance(0.1):
            self.nest(margins, lambda at: [f"{element(at)} = 2*{element(at)}"])
        if self.chance(0.25) and margins[axis := rng.randrange(self.rank)][0]:
            self.nest(margins, lambda at: [f"{element(at)} = 1"], axis)
            margins[axis] = margins[axis][0] - 1, margins[axis][1]
        if self.chance(0.1):
            self.lines.append("... gbarrier")
        self.margins[target], self.last = margins, target

    def temporary(self):
        if self.chance(0.15) and (unused := sorted(self.temporaries.keys() - {"f", self.last})):
            del self.margins[name := self.rng.choice(unused)]
            return name
        name, space = f"t{len(self.temporaries)}", lp.AddressSpace.GLOBAL
        self.temporaries[name] = lp.TemporaryVariable(name, self.rng.choice(self.kinds), self.shape(self.rank), space)
        return name

    def shape(self, rank):
        return (lp.symbolic.parse(self.length),) * rank


def chain(rng):
    c = _Chain(rng)
    if c.chance(0.2):
        c.around.append(c.loop("time", 0, 2))
        c.lines.append(f"for {c.around[0]}")
    for _ in range(rng.randint(1, 3)):
        c.stage(c.names[3] if c.chance(0.12) else c.temporary())
    c.stage(c.names[0] if c.chance(0.2) else c.names[2])
    text = "\n".join(c.lines + ["end"] * len(c.around))
    data = [lp.GlobalArg(n, dtype, c.shape(1 + (n in SQUARE)), is_input=True) for n, dtype in c.dtypes.items()]
    data += [lp.ValueArg(name, np.int32) for name in c.sizes]
    data += [each for name, each in c.temporaries.items() if name != "f" or "f = " in text]
    options = {"assumptions": "n >= 0" * bool(c.sizes), "seq_dependencies": True, "lang_version": (2018, 2)}
    kernel = lp.make_kernel(c.domains, text, data, **options)
    for order in c.orders:
        kernel = lp.prioritize_loops(kernel, order) if len(order) > 1 else kernel
    types = {**c.dtypes, **{name: each.dtype.numpy_dtype for name, each in c.temporaries.items()}}
    told = "\n".join([*c.domains, text, ", ".join(f"{name}: {dtype}" for name, dtype in types.items())])
    return Sample(kernel, told, None, c.family, c.dtypes, c.sizes, c.length, [], set(), 0.0)


KERNELS["chains"] = chain


def _run(d):
    """Some statements, most often all and otherwise neighbours."""
    insns = [insn for insn in d.statements if insn.assignees]
    first = d.one(0, 0, d.rng.randrange(len(insns)))
    return insns[first : d.one(None, None, d.rng.randint(first + 1, len(insns)))]


@drawn(3, home="chains")
def fuse_nests(d):
    insns = _run(d)
    own = d.one(insns[-1], insns[-1], d.one(*insns)).within_inames
    own -= frozenset.intersection(*(insn.within_inames for insn in insns)) if d.one(0, 1, 1) else set()
    tile = {iname: d.one(1, 1, 2, 3, 4, 7) for iname in (d.some(own) if own and d.rng.random() < 0.95 else ())}
    options = d.one({}, {"copies": d.one(1, 2, 3)}, {"keep_halo": True} if len(tile) == 1 else {}) if tile else {}
    ids = ",".join(insn.id for insn in insns)
    d.do("fuse_nests", ids, tile, **options)
    inner = [iname for iname in d.s._flat.id_to_insn[insns[-1].id].within_inames if iname.endswith("_inner")]
    if inner and d.rng.random() < 0.25:
        d.do("fuse_nests", ids, {d.among(inner): d.one(1, 2)}, keep_halo=True)
    if tile and d.rng.random() < 0.4:
        d.do("split", f"{next(iter(tile))}_outer", d.one(options.get("copies", 1), 2), inner="g.0")


@drawn(1, home="chains")
def reuse_storage(d):
    arrays = [name for name, each in d.s._knl.temporary_variables.items() if each.shape]
    d.do("reuse_storage", *d.one((), (), (",".join(d.some(arrays, 3)),)))


@drawn(1, home="chains")
def specialize(d):
    size, insns = d.among(d.sizes), _run(d)
    named = d.one((), (",".join(insn.id for insn in insns),)) if all_loops(*insns) else ()
    d.do("specialize", *named, **{size: d.one(d.sizes[size], d.sizes[size], 1)})
