"""Random statements as generators write them, and draws for the steps that rewrite expressions."""

import loopy as lp
import numpy as np
from random_data import SQUARE, Sample
from random_steps import KERNELS, drawn


class _Writer:
    """Sums in sums, idle zeros and ones, reshaped subscripts, gathers and conditions, on whole numbers."""

    def __init__(self, rng):
        self.rng, self.sizes, self.domains = rng, rng.choice([[], ["n"], ["n"], ["n"]]), []
        self.length = "n + 6" if self.sizes else str(rng.choice([6, 9]))
        self.family = rng.choice(["float", "float", "float", "integer"])
        kinds = ["f4", "f8"] if self.family == "float" else ["i1", "i4", "u4", "i8"]
        kinds = rng.choice([kinds, [rng.choice(kinds)], [rng.choice(kinds)]])
        self.dtypes = {name: np.dtype(rng.choice(kinds)) for name in "pqwzxv"} | {"idx": np.dtype("i4")}
        self.matrices = ["p", "q"]

    def loop(self, stem, rng, outer=None):
        name = f"{stem}{len(self.domains)}"
        ends = [f"0 <= {name} < 3", f"0 <= {name} < 2", f"1 <= {name} < 6", f"0 <= {name} < {self.length}"]
        ends += [f"0 <= {name} < n"] * 2 * len(self.sizes) + [f"0 <= {name} <= {outer}"] * bool(outer)
        self.domains.append(f"{{[{name}]: {rng.choice(ends)}}}")
        return name

    def index(self, loops, rng):
        one = rng.choice(loops)
        odd = [f"idx[{one}] % 3", f"((0 + {one}*1) % 6) // 1", f"(3*{one} + 2) // 3", f"{one} + idx[{one}] % 1"]
        return rng.choice([one] * 6 + odd)

    def value(self, loops, depth, rng):
        if not depth:
            first, second = self.index(loops, rng), self.index(loops, rng)
            return rng.choice(
                [f"{rng.choice(self.matrices)}[{first}, {second}]"] * 2 + [f"{rng.choice('xv')}[{first}]"]
            )
        point = ".0" * (self.family == "float" and rng.random() < 0.8)
        forms = ["({a} + {b})", "{a}*{b}", "(0{p} + {a} + 0{p})", "1{p}*{a}", "(0{p}*{a} - {b})", "sum", "sum", "sum"]
        form = rng.choice([*forms, "({a} if idx[{i}] > 0 else {b})", "({a} if {i} < 3 else {b})", "({a} + -0{p})"])
        if form == "sum":
            k = self.loop("k", rng, loops[-1] if loops[-1] in self.domains[-1].split(":")[0] else None)
            inner = [*rng.sample(loops, rng.randint(0, len(loops))), k]
            factors = (self.value(inner, level, rng) for level in (depth - 1, 0))
            return f"sum({k}, {self.value([*loops, k], 0, rng)}*{'*'.join(factors)})"
        a = self.value(loops, depth - 1, rng)
        return form.format(a=a, b=self.value(loops, rng.randrange(depth), rng), i=rng.choice(loops), p=point)


def generated(rng):
    c, lines, orders, around = _Writer(rng), [], [], []
    if rng.random() < 0.25:
        around = [c.loop("time", rng)]
    seeds = [rng.random()]
    seeds.append(rng.choice([seeds[0], seeds[0], rng.random()]))  # The same seed repeats a statement's value.
    for number, (target, seed) in enumerate(zip([rng.choice("wwwp"), "z"], seeds, strict=True)):
        own = type(rng)(seed)
        loops = [c.loop("i", own), c.loop("j", own)]
        c.matrices += ["w"] * (number and rng.random() < 0.2)
        c.matrices[0] = "q" if target == "p" else "p"
        value = c.value(loops + around, own.choice([2, 3]), own)
        lines += [f"for {', '.join(loops)}", f"{target}[{', '.join(loops)}] = {value}", "end"]
        orders.append(around + loops)
    text = "\n".join([f"for {name}" for name in around] + lines + ["end"] * len(around))
    shape = lp.symbolic.parse(c.length)
    data = [lp.GlobalArg(n, dtype, (shape,) * (1 + (n in SQUARE)), is_input=True) for n, dtype in c.dtypes.items()]
    data += [lp.ValueArg(name, np.int32) for name in c.sizes]
    options = {"seq_dependencies": True, "lang_version": (2018, 2)}
    kernel = lp.make_kernel(c.domains, text, data, **options)
    for order in orders:
        kernel = lp.prioritize_loops(kernel, order)
    told = "\n".join([*c.domains, text, ", ".join(f"{name}: {dtype}" for name, dtype in c.dtypes.items())])
    return Sample(kernel, told, None, c.family, c.dtypes, c.sizes, c.length, [], set(), 0.0)


KERNELS["generated"] = generated


@drawn(1, home="generated")
def simplify(d):
    d.do("simplify")


@drawn(2, home="generated")
def share(d):
    named = d.one((), (), (d.statement().id,))
    options = d.one({}, {}, {}, {"tiled": d.loop()})
    d.do("share", *named, sizes=dict.fromkeys(d.sizes, d.one(50, 3000)), **options)


@drawn(1, home="generated")
def batch(d):
    d.do("batch", [insn.id for insn in d.statements if insn.reduction_inames()])
