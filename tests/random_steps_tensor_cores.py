"""Sums of products in many forms, and the draw of `mma` with its staging."""

import contextlib

import loopy as lp
import numpy as np
from random_data import Sample
from random_steps import KERNELS, Refused, drawn

from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.mma.products import tag_of
from loopwright.ir.statements import accesses


class Product(Sample):
    def inputs(self, sizes, data, seed):
        rng, arrays = np.random.default_rng(seed), self.kernel.default_entrypoint.arg_dict
        shapes = {name: [eval(str(length), dict(sizes)) for length in arrays[name].shape] for name in self.dtypes}
        return {name: self._array(rng, name, tuple(shape), data) for name, shape in shapes.items()}


def product(rng, sums_apart=False):
    def maybe(text, chance=0.3):
        return text if rng.random() < chance else ""

    def element(name, *axes):
        axes = rng.sample(axes, len(axes))
        shapes[name] = ", ".join(lengths[axis] for axis in axes) + ","
        return f"{name}[{', '.join(axes)}]"

    lengths = {
        loop: rng.choice([size, size, str(rng.choice([1, 3, 8, 20]))]) for loop, size in zip("ijk", "mnl", strict=True)
    }
    step, shapes = rng.choice([1, 2]), {}
    window, mirrored = f"{step}*j + k", f"j - k + {lengths['k']}"
    lengths |= {"b": "2", "r": "2", "x": "3", window: f"{step}*{lengths['j']} + {lengths['k']}"}
    lengths[mirrored] = f"{lengths['j']} + {lengths['k']} + 1"
    batch, outer = [*maybe("b")], [*maybe("r")]
    if rng.random() < 0.2:
        term = f"{element('a', 'i', rng.choice([window, mirrored]), *batch)} * {element('f', 'k', *outer)}"
    elif outer and rng.random() < 0.4:
        lengths["r + i"] = f"{lengths['i']} + 1"
        term = f"{element('a', 'r', 'k')} * {element('f', 'r + i', 'j', 'k')}"
    else:
        term = f"{element('a', 'i', 'k', *batch, *outer)} * {element('f', 'k', 'j', *outer)}"
    match rng.randrange(9):
        case 0 | 1:
            term = f"{element('g', rng.choice('ijk'))} * {term}"
        case 2:
            term = f"{term} - {element('g', 'i', 'k')} * {element('h', 'k', 'j')}"
        case 3:
            term = f"{term} * sum(x, {element('g', 'x', 'i')} * {element('h', 'x', 'k')})"
        case 4:
            term = f"{term} * (j - 2*k)"
    result, sums = element("c", "i", "j", *batch), ", ".join([*outer, "k"])
    total = f"sum(({sums},), {term})"
    statement = rng.choice(
        [f"{total}"] * 3 + [f"2*{total} - {result}", f"{total} if i > 1 else 7", f"{result} + {term}"]
    )
    box = " and ".join(f"0 <= {loop} < {lengths[loop]}" for loop in ["i", "j", *batch])
    domains = [f"{{[{', '.join(['i', 'j', *batch])}]: {box}{maybe(' and j <= i', 0.15)}}}"]
    domains += [f"{{[k]: 0 <= k < {lengths['k']}{maybe(rng.choice([' and k <= i', ' and k >= j']), 0.2)}}}"]
    domains += [
        f"{{[{loop}]: 0 <= {loop} < {lengths[loop]}}}" for loop in "rx" if f"({loop}," in statement or loop in outer
    ]
    dtype = np.dtype(rng.choice(["f8", "f8", "f2", "f2", "f4"]))
    dtypes = dict.fromkeys(shapes, dtype) | {"c": np.result_type(dtype, "f4")}
    args = [lp.GlobalArg(name, dtypes[name], shape=shape, is_input=True) for name, shape in shapes.items()]
    kernel = lp.make_kernel(domains, f"{result} = {statement}", [*args, ...], lang_version=(2018, 2))
    sizes = sorted(kernel.default_entrypoint.arg_dict.keys() & set("mnl"))
    text = f"{domains} {result} = {statement} in {dtype}"
    return Product(kernel, text, None, "floats", dtypes, sizes, "", [], set(), 0.0)


KERNELS["products"] = product


@drawn(1, home="products")
def mma(made):
    def plain(loops):
        return sorted(iname for iname in loops if kind_of(made.s._knl, iname) is Kind.PLAIN)

    if not any(insn.reduction_inames() for insn in made.statements):
        made.do("as_reduction", made.one("k", made.loop()))
    insn = made.statement(lambda insn: insn.reduction_inames() and len(plain(insn.within_inames)) > 1)
    loops = [*made.rng.sample(plain(insn.within_inames), 2), made.among(plain(insn.reduction_inames()))]
    if {"i", "j", "k"} <= {*insn.within_inames, *insn.reduction_inames()} and made.rng.random() < 0.8:
        loops = made.one(["i", "j", "k"], ["i", "j", "k"], ["j", "i", "k"])
    for axis, iname in enumerate(list(loops)):
        if made.rng.random() < 0.7:
            outer = made.one(None, f"g.{axis}") if axis < 2 else None
            made.do("split", iname, made.one(4, 8, 16, 16, 20), outer=outer)
            loops[axis] = f"{iname}_inner"
    warps = made.one((1, 1), (1, 1), (2, 1), (1, 2), (2, 2))
    made.do("mma", *loops, warps=warps, depth=made.one(None, None, 8), tf32=made.one(False, True))
    step = made.among(iname for iname in made.s._order if tag_of(made.s._knl, iname))
    reads = {use.name for insn in made.statements for use in accesses(insn) if use.index and step in use.summed}
    with contextlib.suppress(Refused):
        for array in made.some(reads, 3) * made.one(0, 1, 1, 1):
            made.do("prefetch", array, step, **made.one({}, {}, {}, {"transpose": True}, {"pad": 1}))
        made.do("pipeline", made.among({"k_outer", "r"}.intersection(made.s._order)), made.one(1, 2, 3, 4))
