"""Random small kernels, each written twice: for loopy, and as plain Python that shares no code with Loopwright."""

import random
from dataclasses import dataclass, field

import islpy as isl
import loopy as lp
import numpy as np

VECTORS, MATRICES = ("a", "b", "x"), ("p", "q", "w")
READ_ONLY = ("x", "w")


@dataclass
class Sample:
    kernel: object
    text: str
    python: str
    arrays: list[str]
    sizes: list[str]
    dtype: str
    length: str

    def inputs(self, sizes, seed):
        rng, length = np.random.default_rng(seed), eval(self.length, dict(sizes))
        values = {name: rng.uniform(0.5, 1.5, (length,) * (1 + (name in MATRICES))) for name in self.arrays}
        values = {name: value.astype(self.dtype) for name, value in values.items()}
        return values | ({"idx": rng.integers(0, 3, length, dtype=np.int32)} if "idx" in self.arrays else {})

    def evaluate(self, sizes, inputs):
        scope = {name: value.astype(np.float64 if name != "idx" else int) for name, value in inputs.items()}
        scope |= {**sizes, "row": {}}
        exec(self.python, scope)
        return {name: scope[name] for name in inputs}


@dataclass
class _Writer:
    rng: random.Random
    bounds: list[str]
    dtype: str
    loopy: list[str] = field(default_factory=list)
    python: list[str] = field(default_factory=list)
    domains: list[dict[str, str]] = field(default_factory=list)
    sums: set[str] = field(default_factory=set)
    priorities: list[tuple[str, ...]] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    temporaries: list[object] = field(default_factory=list)
    depth: int = 0

    def line(self, loopy, python=None):
        self.loopy.append(loopy)
        self.python += ["    " * self.depth + (python or loopy)]

    def open(self, iname, low, high):
        self.line(f"for {iname}", f"for {iname} in range({low}, {high}):")
        self.depth += 1
        return f"{low} <= {iname} < {high}"

    def close(self):
        self.depth -= 1
        self.loopy.append("end")

    def chance(self, probability):
        return self.rng.random() < probability

    def subscript(self, iname, loops):
        form = self.rng.choices(["{i}", "{i}+1", "{i}+2", "{n}+2-{i}", "2*{i}", "{i}+{j}", "idx[{i}]", "1"],
                                [16, 4, 2, 1, 1, 1, 1, 1])[0]  # fmt: skip
        self.used |= {"idx"} if "idx" in form else set()
        return form.format(i=iname, j=self.rng.choice(loops), n="+".join(self.bounds))

    def element(self, loops, *, written):
        is_matrix = self.chance(0.85 if len(loops) > 1 else 0.15)
        names = MATRICES if is_matrix else VECTORS
        name = self.rng.choice(names[:2]) if written else names[2]
        self.used.add(name)
        inames = self.rng.sample(loops, 2) if len(loops) > 1 else loops * 2
        return f"{name}[{', '.join(self.subscript(iname, loops) for iname in inames[: 1 + is_matrix])}]"

    def value(self, loops):
        terms = [self.element(loops, written=self.chance(0.3)) for _ in range(self.rng.randint(1, 2))]
        return f"0.5*{' + '.join(terms)}*{self.element(loops, written=False)}"

    def statement(self, loops, domain):
        """Adds any loop of its own to `domain`."""
        target, number = self.element(loops, written=True), len(self.loopy)
        kind = self.rng.choices(["plain", "update", "sum", "scalar", "total", "if", "row"], [4, 3, 5, 2, 2, 1, 1])[0]
        inner = f"k{number}"
        high = self.rng.choice([*self.bounds, "3", "4", loops[0], f"{loops[-1]}+1"])
        if kind == "plain":
            self.line(f"{target} = {self.value(loops)}")
        elif kind == "update":
            self.line(f"{target} = {target} + {self.value(loops)}")
        elif kind == "if":
            test = self.rng.choice([f"{loops[-1]} >= 2", f"{loops[0]} % 2 == 0", f"x[{loops[-1]}] > 1"])
            self.used |= {"x"} if "x" in test else set()
            assignment = f"{target} = {self.value(loops)}"
            self.line(f"if {test}\n{assignment}\nend", f"if {test}: {assignment}")
        elif kind == "scalar":
            self.temporaries.append(lp.TemporaryVariable(f"t{number}", self.dtype, shape=()))
            self.line(f"t{number} = {self.value(loops)}")
            self.line(f"{target} = t{number} + {self.value(loops)}")
        elif kind == "sum":
            term, rest = self.value([*loops[-1:], inner]), f" + {target}" * self.chance(0.3)
            low = int(high in ("3", "4") and self.chance(0.5))
            domain[inner] = f"{low} <= {inner} < {high}"
            self.sums.add(inner)
            python = f"{target} = sum({term} for {inner} in range({low}, {high})){rest}"
            self.line(f"{target} = sum({inner}, {term}){rest}", python)
        elif kind == "total":
            self.temporaries.append(lp.TemporaryVariable(f"t{number}", self.dtype, shape=()))
            self.line(f"t{number} = 1")
            domain[inner] = self.open(inner, 0, high if high != loops[0] else f"{high}+1")
            self.line(f"t{number} = {self.rng.choice(['', '', '0.5*'])}t{number} + {self.value([loops[-1], inner])}")
            self.close()
            self.line(f"{target} = t{number}")
        else:
            self.temporaries.append(lp.TemporaryVariable(f"row{number}", self.dtype, shape=(3,)))
            other = f"r{number}"
            domain[inner], fill = self.open(inner, 0, 3), self.value([loops[-1], inner])
            self.line(f"row{number}[{inner}] = {fill}", f"row[{inner}] = {fill}")
            self.close()
            domain[other] = self.open(other, 0, 3)
            update = f"{target} = {target} + row@[2 - {other}]"
            self.line(update.replace("@", str(number)), update.replace("@", ""))
            self.close()

    def nest(self, names, around):
        loops, domain = [], {}
        for iname in names[: self.rng.randint(1, 2)]:
            high = f"{loops[0]}+1" if loops and self.chance(0.3) else self.rng.choice(self.bounds)
            low = 0 if loops else self.rng.choice([0, 0, 0, 1])
            domain[iname] = self.open(iname, low, high)
            loops.append(iname)
        for _ in range(self.rng.choice([1, 1, 2])):
            self.statement(loops, domain)
        for _ in loops:
            self.close()
        self.domains.append(domain)
        self.priorities.append((*around, *loops))

    def domain_texts(self, sums_apart):
        for domain in self.domains:
            apart = [iname for iname in domain if sums_apart and iname in self.sums]
            for inames in [[iname for iname in domain if iname not in apart], *([iname] for iname in apart)]:
                yield f"{{[{', '.join(inames)}]: {' and '.join(map(domain.get, inames))}}}"


def sample(rng, sums_apart=False):
    """With `sums_apart` it is the same kernel, but each sum has a domain of its own."""
    sizes = rng.choice([[], ["n"], ["n", "m"]])
    bounds = sizes + [str(rng.choice([3, 4, 5, 6, 7])) for _ in range(2 - len(sizes))]
    writer = _Writer(rng, bounds, rng.choice(["float32", "float64"]))
    around = ("t",) * writer.chance(0.15)
    if around:
        writer.domains.append({"t": writer.open("t", 0, 2)})
    for names in [rng.choice(["ij", "ji"]), "uv"][: rng.choice([1, 1, 2])]:
        writer.nest(names, around)
    if around:
        writer.close()

    length = f"2*({'+'.join(bounds)})+8"
    arrays = sorted(writer.used)
    arguments = [
        lp.GlobalArg(name, np.int32 if name == "idx" else writer.dtype, shape=f"{length}," * (1 + (name in MATRICES)),
                     is_input=True)
        for name in arrays
    ]  # fmt: skip
    arguments += [lp.ValueArg(name, np.int32) for name in sizes]
    text, domains = "\n".join(writer.loopy), list(writer.domain_texts(sums_apart))
    kernel = lp.make_kernel(
        domains, text, arguments + writer.temporaries, seq_dependencies=True, lang_version=(2018, 2)
    )
    if sizes and writer.chance(0.7):
        kernel = lp.assume(kernel, isl.BasicSet(f"[{', '.join(sizes)}] -> {{ : {', '.join(sizes)} >= 0 }}"))
    for chain in writer.priorities:
        kernel = lp.prioritize_loops(kernel, chain) if len(chain) > 1 else kernel
    return Sample(kernel, "\n".join([*domains, text]), "\n".join(writer.python), arrays, sizes, writer.dtype, length)
