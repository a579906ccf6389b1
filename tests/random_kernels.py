"""Random small kernels, over floats and integers of mixed widths.

A kernel whose arrays all have one type is also written as plain Python, which shares no code with Loopwright.
"""

import random
from dataclasses import dataclass, field

import islpy as isl
import loopy as lp
import numpy as np
from random_data import SQUARE, Sample

VECTORS, MATRICES = ("a", "b"), ("p", "q")
INTEGERS = ("i1", "u1", "i2", "u2", "i4", "i4", "u4", "i8", "i8")
FAMILIES = {
    "one float": (5, None, ("f4", "f8")),
    "one integer": (1, None, ("i4", "u4", "i8")),
    "floats": (3, ("f4", "f8"), ("f4", "f4", "f8", "f8", "i2", "i4")),
    "integers": (5, INTEGERS, INTEGERS),
    "counts": (1, ("i4", "i8"), ("f4", "f8", "i4")),
}
"""For each its weight, the types of written variables, and those of read-only arrays."""


@dataclass
class _Writer:
    rng: random.Random
    bounds: list[str]
    length: str
    family: str
    written_types: tuple[str, ...]
    read_types: tuple[str, ...]
    is_repeated: bool
    loopy: list[str] = field(default_factory=list)
    python: list[str] = field(default_factory=list)
    domains: list[dict[str, str]] = field(default_factory=list)
    sums: set[str] = field(default_factory=set)
    apart: set[str] = field(default_factory=set)
    priorities: list[tuple[str, ...]] = field(default_factory=list)
    dtypes: dict[str, np.dtype] = field(default_factory=dict)
    temporaries: list[object] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    kinds: set[str] = field(default_factory=set)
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

    def array(self, name, types=None):
        types = types or (self.read_types if name in ("x", "y", "w", "sign") else self.written_types)
        self.dtypes.setdefault(name, np.dtype(self.rng.choice(types)))
        return name

    def temporary(self, prefix="t", shape=(), *, may_infer=False, **options):
        name, dtype = f"{prefix}{len(self.temporaries)}", self.rng.choice(self.written_types)
        dtype = None if may_infer and self.chance(0.6) else dtype
        self.temporaries.append(lp.TemporaryVariable(name, dtype, shape=shape, **options))
        return name

    def subscript(self, iname, loops):
        form = self.rng.choices(["{i}", "{i}+1", "{i}+2", "{n}+2-{i}", "2*{i}", "{i}+{j}", "idx[{i}]", "1"],
                                [20, 4, 2, 1, 1, 1, 1, 1])[0]  # fmt: skip
        if "idx" in form:
            self.array("idx", ["i4"])
        return form.format(i=iname, j=self.rng.choice(loops), n="+".join(self.bounds))

    def element(self, loops, *, written=False):
        is_matrix = self.chance(0.7 if len(loops) > 1 else 0.15)
        name = self.rng.choice((MATRICES if is_matrix else VECTORS) if written else "w" if is_matrix else "xy")
        inames = self.rng.sample(loops, 2) if len(loops) > 1 else loops * 2
        return f"{self.array(name)}[{', '.join(self.subscript(iname, loops) for iname in inames[: 1 + is_matrix])}]"

    def value(self, loops):
        first, second, third = (self.element(loops, written=not at and self.chance(0.25)) for at in range(3))
        half = "0.5*" * ("integer" not in self.family and self.chance(0.3))
        form, piece = self.rng.choice([
            ("{a} + {h}{b}*{c}", "{b}*{c}"), ("{a} + {b} + {c}", "{b} + {c}"), ("{a} - {b}", "{a} - {b}"),
            ("{h}{b}*{c}", "{b}*{c}"), ("{b}*{c}", "{b}"), ("{a}", "{a}"), ("({b} + {c})*{b}", "{b} + {c}"),
            ("{b}*{c}*{b}", "{b}*{c}"), ("({b} if {c} > 0 else {a})", "{b}"), ("{b} + {s}", "{b} + {s}"),
        ])  # fmt: skip
        if not self.family.startswith("one") and self.chance(0.1):
            form, piece = self.rng.choice([("({b} > {c})", "{b} > {c}"), ("({b} > 0)*{a}", "{b} > 0")])
        index = self.rng.choice([*loops, *self.bounds])
        names = {"a": first, "b": second, "c": third, "h": half, "s": index}
        self.pieces.append(piece.format(**names))
        return form.format(**names)

    def extreme(self):
        self.kinds.add("extreme")
        is_function = self.family == "one float" and self.chance(0.7)
        return self.rng.choice(["fmin", "fmax"] if is_function else ["minimum", "maximum"])

    def updated(self, total, loops):
        """A statement that updates `total`."""
        form = self.rng.choice(["after", "after", "after", "before", "minus", "extreme", "extreme", "product"])
        if form == "extreme":
            return f"{total} = {self.extreme()}({total}, {self.value(loops)})"
        if form == "product":
            return f"{total} = {total}*{self.array('sign')}[{loops[-1]}]"
        if form == "minus":
            return f"{total} = {total} - {self.element(loops)}"
        return (
            f"{total} = {total} + {self.value(loops)}"
            if form == "after"
            else f"{total} = {self.value(loops)} + {total}"
        )

    def perhaps(self, statement, loops, probability):
        if not self.chance(probability):
            return self.line(statement)
        test = self.rng.choice([f"{loops[-1]} >= 2", f"{loops[0]} % 2 == 0", f"{self.array('x')}[{loops[-1]}] > 0"])
        return self.line(f"if {test}\n{statement}\nend", f"if {test}: {statement}")

    def inner(self, loops):
        """A new loop's name, and its end."""
        end = self.rng.choice([*self.bounds, *self.bounds, "3", "4", loops[0], f"{loops[-1]}+1"])
        return f"k{len(self.loopy)}", end

    def summed(self, loops, domain, suffix=""):
        """A new loop for a reduction, and its clause in Python."""
        iname, high = self.inner(loops)
        iname, low = iname + suffix, int(high in ("3", "4") and self.chance(0.5))
        domain[iname] = f"{low} <= {iname} < {high}"
        self.sums.add(iname)
        return iname, f" for {iname} in range({low}, {high})"

    def own(self, name, loops, types=None):
        """An element for each iteration."""
        return f"{self.array(name, types)}[{loops[0]}, {loops[-1] if len(loops) > 1 else 0}]"


def _plain(w, loops, domain):
    w.perhaps(f"{w.element(loops, written=True)} = {w.value(loops)}", loops, 0.25)


def _update(w, loops, domain):
    w.perhaps(w.updated(w.element(loops[: w.rng.randint(1, 2)], written=True), loops), loops, 0.2)


def _scalar(w, loops, domain):
    name, target = w.temporary(may_infer=True), w.element(loops[: w.rng.randint(1, 2)], written=True)
    w.line(f"{name} = {w.value(loops)}")
    w.line(f"{target} = {w.rng.choice([target, w.value(loops)])} + {name}{f'*{name}' * ('integer' in w.family)}")


def _reduction(w, loops, domain):
    target, (iname, clause) = w.element(loops, written=True), w.summed(loops, domain)
    operation = w.rng.choice(["sum"] * 5 + ["product", "extreme"])
    operation, term = (
        w.extreme().removeprefix("f")[:3] if operation == "extreme" else operation,
        w.value([loops[-1], iname]),
    )
    if operation == "product":
        term = f"{w.array('sign')}[{iname}]"
    elif operation != "sum":  # loopy has no starting value for the least of some truths.
        term = f"{term} + 2000" if ">" in term else term
    elif w.chance(0.4):
        term = f"{w.element(loops)}*{w.element([iname])}*{w.element([loops[-1], iname])}"
    if operation == "sum" and w.chance(0.2):
        second, more = w.summed(loops, domain, "b")
        iname, clause, term = f"({iname}, {second})", clause + more, f"({term})*{w.element([second])}"
    rest = w.rng.choice(["", "", f" + {target}", f" + {w.element(loops)}"])
    w.line(
        f"{target} = reduce({operation}, {iname}, {term}){rest}",
        f"{target} = fold('{operation}', ({term}{clause})){rest}",
    )


def _total(w, loops, domain):
    name, (iname, high) = w.temporary(), w.inner(loops)
    w.line(f"{name} = {w.element(loops)}")
    domain[iname] = w.open(iname, 0, high if high != loops[0] else f"{high}+1")
    if w.chance(0.3):
        w.line(f"{(term := w.temporary(may_infer=True))} = {w.value([loops[-1], iname])}")
        w.line(f"{name} = {name} + {term}")
    elif w.chance(0.15):
        w.line(f"{name} = {w.element([iname])} - {name}")
    else:
        w.perhaps(w.updated(name, [loops[-1], iname]), [iname], 0.2)
    w.close()
    w.line(f"{w.element(loops, written=True)} = {name}")


def _row(w, loops, domain, **options):
    name, (iname, _), target = w.temporary("row", (3,), **options), w.inner(loops), w.element(loops, written=True)
    domain[iname], fill = w.open(iname, 0, 3), w.value([loops[-1], iname])
    w.line(f"{name}[{iname}] = {fill}", f"row[{iname}] = {fill}")
    w.close()
    other = f"r{len(w.loopy)}"
    domain[other] = w.open(other, 0, 3)
    update = f"{target} = {target} + @[2 - {other}]"
    w.line(update.replace("@", name), update.replace("@", "row"))
    w.close()


def _shared_rows(w, loops, domain):
    types, w.written_types = w.written_types, w.written_types[:1]
    for _ in range(2):
        _row(w, loops, domain, base_storage="pool", address_space=lp.AddressSpace.PRIVATE)
    w.written_types = types


def _halo(w, loops, domain):
    iname, at = f"k{len(w.loopy)}", f"{loops[-1]} + k{len(w.loopy)} - 2"
    domain[iname] = f"0 <= {iname} < 3"
    w.sums.add(iname)
    fill = w.rng.choice(["0", "0", "300", "-1"] + ["0.5"] * ("float" in w.family))
    inside, name = f"{at} >= 0 and {at} < {w.length}", w.array("edged", w.read_types)
    term = f"({name}[{at}] if {inside} else @)*{w.array('y')}[{iname}]"
    target, python = w.element(loops, written=True), term.replace("@", f"np.array({fill}).astype(T)[()]")
    w.line(
        f"{target} = sum({iname}, {term.replace('@', fill)})",
        f"{target} = fold('sum', ({python} for {iname} in range(3)))",
    )


def _histogram(w, loops, domain):
    target = f"{w.array('h', [t for t in w.written_types if int(t[1]) >= 4])}[{w.array('idx', ['i4'])}[{loops[-1]}]]"
    statement, is_atomic = w.updated(target, loops), "histogram" not in w.kinds and w.chance(0.4)
    if is_atomic or "atomic" in w.kinds:
        w.kinds.add("atomic")
    w.line(statement + " {atomic}" * ("atomic" in w.kinds), statement)


def _scatter(w, loops, domain):
    """No two iterations write one element, but only the data says so."""
    if "scatter" in w.kinds or w.is_repeated:
        return _plain(w, loops, domain)
    index = f"{w.array('perm', ['i4'])}[{loops[0]}], {loops[-1] if len(loops) > 1 else 0}"
    return w.line(f"{w.array('z')}[{index}] = {w.value(loops)}")


def _sparse(w, loops, domain):
    number, idx = len(w.loopy), w.array("idx", ["i4"])
    first, stop, iname = f"first{number}", f"stop{number}", f"k{number}"
    w.temporaries += [lp.TemporaryVariable(name, np.int32, shape=()) for name in (first, stop)]
    w.line(f"{first} = {idx}[{loops[-1]}]")
    w.line(f"{stop} = 3*{idx}[{loops[-1]} + 1]")
    domain[iname] = f"{first} <= {iname} < {stop}"
    w.apart.add(iname)
    target, term = w.element(loops, written=True), f"{w.array('x')}[{iname}]*{w.element(loops)}"
    w.line(
        f"{target} = sum({iname}, {term})", f"{target} = fold('sum', ({term} for {iname} in range({first}, {stop})))"
    )


def _fraction(w, loops, domain):
    """Quotients, whose meaning depends on the type of the result."""
    target, top = w.own("e", loops, ["f4", "f8"] + ["i4", "i8"] * ("integer" in w.family)), w.element(loops)
    form = w.rng.choice(["plain", "scalar", "update", "sum"] if "float" in w.family else ["plain", "scalar"])
    iname, high = w.summed(loops, domain) if form == "sum" else w.inner(loops)
    top = f"{w.array('w')}[{loops[-1]}, {iname}]" if form in ("sum", "update") else top
    w.pieces.append(
        piece := w.rng.choice(
            [f"{top} / 3", f"{top} / 3", f"({loops[-1]} + 1) / 3", f"{top} / 0.7"][: 3 + ("float" in w.family)]
        )
    )
    if form == "scalar":
        w.temporaries.append(lp.TemporaryVariable(name := f"t{len(w.temporaries)}", w.dtypes["e"], shape=()))
        w.line(f"{name} = {piece}", "pass")
        w.line(f"{target} = {name} + {w.element(loops)}", "pass")
    elif form == "update":
        domain[iname] = w.open(iname, 0, high if high != loops[0] else f"{high}+1")
        w.line(f"{target} = {target} + {piece}", "pass")
        w.close()
    else:
        w.line(
            f"{target} = sum({iname}, {piece})" if form == "sum" else f"{target} = {piece} + {w.element(loops)}", "pass"
        )
    w.kinds.add(f"fraction {form}")


def _argmax(w, loops, domain):
    iname, clause = w.summed(loops, domain)
    term, position = f"{w.element([loops[-1], iname])} + 1", iname
    if w.chance(0.5):
        second, more = w.summed(loops, domain, "b")
        term, position = f"{term} + {w.element([second])}", f"100*{iname} + {second}"
        w.priorities.append((iname, second))
        iname, clause = f"({iname}, {second})", clause + more
    if "argmax" not in w.kinds:
        w.dtypes["top"] = np.dtype(
            w.written_types[0] if w.family.startswith("one") else "f8" if w.family != "integers" else "i8"
        )
    targets = f"{w.own('top', loops)}, {w.own('at', loops, ['i4'])}"
    w.line(f"{targets} = argmax({iname}, {term}, {position})", f"{targets} = argmax(({term}, {position}){clause})")


_STATEMENTS = {
    _plain: 4, _update: 5, _reduction: 7, _scalar: 2, _total: 3, _row: 1, _halo: 1, _histogram: 1.5, _scatter: 0.7,
    _sparse: 0.7, _fraction: 2, _argmax: 1, _shared_rows: 0.5,
}  # fmt: skip


def _nest(w, names, around):
    loops, domain = [], {}
    for iname in names[: w.rng.randint(1, 2)]:
        high = f"{loops[0]}+1" if loops and w.chance(0.3) else w.rng.choice(w.bounds)
        domain[iname] = w.open(iname, 0 if loops else w.rng.choice([0, 0, 0, 1]), high)
        loops.append(iname)
    for statement in w.rng.choices(list(_STATEMENTS), list(_STATEMENTS.values()), k=w.rng.choice([1, 1, 2])):
        statement(w, loops, domain)
        w.kinds.add(statement.__name__.lstrip("_"))
    for _ in loops:
        w.close()
    w.domains.append(domain)
    w.priorities.append((*around, *loops))


def _domain_texts(w, sums_apart):
    for domain in w.domains:
        apart = [iname for iname in domain if iname in w.apart or (sums_apart and iname in w.sums)]
        for inames in [[iname for iname in domain if iname not in apart], *([iname] for iname in apart)]:
            yield f"{{[{', '.join(inames)}]: {' and '.join(map(domain.get, inames))}}}"


def sample(rng, sums_apart=False):
    """With `sums_apart` it is the same kernel, but each sum has a domain of its own."""
    sizes = rng.choice([[], ["n"], ["n", "m"]])
    bounds = sizes + [str(rng.choice([3, 4, 5, 6, 7])) for _ in range(2 - len(sizes))]
    (family,) = rng.choices(list(FAMILIES), [weight for weight, *_ in FAMILIES.values()])
    _, written, read = FAMILIES[family]
    written, read = (written, read) if written else [(rng.choice(read),)] * 2
    length, around = f"2*({'+'.join(bounds)})+8", ("t",) * (rng.random() < 0.15)
    length = length if sizes else str(eval(length))
    w = _Writer(rng, bounds, length, family, written, read, bool(around))
    if around:
        w.domains.append({"t": w.open("t", 0, 2)})
    for names in [rng.choice(["ij", "ji"]), "uv"][: rng.choice([1, 1, 2])]:
        _nest(w, names, around)
    if around:
        w.close()

    dtypes = dict(sorted(w.dtypes.items()))
    arguments = [
        lp.GlobalArg(name, dtype, shape=f"{length}," * (1 + (name in SQUARE)), is_input=True,
                     for_atomic=name == "h" and "atomic" in w.kinds)
        for name, dtype in dtypes.items()
    ]  # fmt: skip
    arguments += [lp.ValueArg(name, np.int32) for name in sizes]
    text, domains = "\n".join(w.loopy), list(_domain_texts(w, sums_apart))
    kernel = lp.make_kernel(domains, text, arguments + w.temporaries, seq_dependencies=True, lang_version=(2018, 2))
    if "shared_rows" in w.kinds:
        is_typed = all(temporary.dtype for temporary in w.temporaries)
        kernel = lp.allocate_temporaries_for_base_storage(kernel if is_typed else lp.infer_unknown_types(kernel))
    if sizes and w.chance(0.7):
        kernel = lp.assume(kernel, isl.BasicSet(f"[{', '.join(sizes)}] -> {{ : {', '.join(sizes)} >= 0 }}"))
    for chain in w.priorities:
        kernel = lp.prioritize_loops(kernel, chain) if len(chain) > 1 else kernel

    is_single = dtypes.get("e") == "f4" or ("fraction sum" in w.kinds and np.dtype("f4") in dtypes.values())
    rounding = (1e-5 if is_single else 1e-13) * bool(w.kinds & {"fraction sum", "fraction update"})
    types = {**dtypes, **{t.name: t.dtype and t.dtype.numpy_dtype for t in w.temporaries}}
    text = "\n".join([*domains, text, ", ".join(f"{name}: {dtype}" for name, dtype in types.items())])
    python = "\n".join(["import numpy as np", *w.python]) if family.startswith("one") else None
    return Sample(kernel, text, python, family, dtypes, sizes, length, w.pieces, w.kinds, rounding)
