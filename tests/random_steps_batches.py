"""Random kernels over particles and cells, and draws for the steps that they need."""

import loopy as lp
import numpy as np
from random_data import Sample
from random_steps import KERNELS, drawn

from loopwright.ir.linear import names_in
from loopwright.ir.statements import update_of

SHAPES = {"x": "n,3", "y": "n,3", "w": "4*n+3", "v": "4*n+3", "start": "n+1", "near": "4*n+3", "nodes": "n,3"}
INDICES = ("start", "near", "nodes")


class Mesh(Sample):
    """Ragged rows of up to four, some empty, and subscripts that often repeat."""

    def inputs(self, sizes, data, seed):
        rng, n = np.random.default_rng(seed), sizes["n"]
        shapes = {name: eval(f"({shape},)", {"n": n}) for name, shape in SHAPES.items()}
        arrays = {name: self._array(rng, name, shapes[name], data) for name in self.dtypes}
        indices = {name: rng.integers(0, max(n, 1), shapes[name], np.int32) for name in INDICES}
        return arrays | indices | {"start": np.cumsum([0, *rng.integers(0, 5, n)], dtype=np.int32)}


def _rows(one):
    """Each particle has neighbours of its own."""
    update = one("f[e] = f[e] + r*d[e]", "y[i,e] = y[i,e] + d[e]", "f[1] = f[1] - r\nf[2] = f[2] + d[0]")
    text = f"""
    for i
    <> first = start[i]
    <> last = start[i+1]
    f[z] = 0
    t = x[i,0]
    for j
    d[c] = x[i,c] - x[near[j],c]
    r = d[0]*d[1] + d[2]
    {one(update, update, f"if r > 0{chr(10)}{update}{chr(10)}end")}
    {one("t = t + r", "t = t + w[j]", "t = t + 1", "t = t + r", "t = r - t")}
    {one("", "y[near[j],a] = y[near[j],a] - d[a]", "v[j] = r", "v[near[j]] = v[near[j]] + r*w[j]")}
    end
    y[i,b] = y[i,b] + f[b] + t
    end"""
    return ["{[j]: first<=j<last}"], text


def _boxes(one):
    """The particles of a box share their neighbours, which lie in other boxes."""
    text = f"""
    for i
    <> low = start[{one("i", "i", "near[i]")}]
    <> high = {one("start[i+1]", "low + 3")}
    for p
    f[z] = z*w[p]
    for k
    <> box = nodes[{one("i", "i", "i", "near[p]")},k]
    <> first = start[box]
    <> last = start[box+1]
    for j
    d[c] = w[p] - c*w[j]
    r = 0 if j == p else d[1]*d[2]
    {one("f[0] = f[0] + r", "f[e] = f[e] + r + d[e]")}
    end
    end
    v[p] = {one("", "v[p] + ")}f[0] - f[2]
    end
    end"""
    return ["{[p]: low<=p<high}", "{[k]: 0<=k<2}", "{[j]: first<=j<last}"], text


def _cells(one):
    """Gather, work on private arrays, and scatter."""
    text = f"""
    for i
    {one("d[c] = w[nodes[i,c]]", "d[c] = x[nodes[i,c],c]", "d[c] = x[i,c]", "d[c] = x[i,c] {if=i%2==0}")}
    f[z] = 0
    for k
    t = 0
    t = t + {one("x[k*(n-1),a]", "x[i,a]", "w[nodes[i,a]]")}*d[a]
    {one("f[e] = f[e]", "f[e] = f[e]", "y[i,e] = y[i,e]", "v[nodes[i,e]] = v[nodes[i,e]]")} + (e + k)*t
    end
    {one("v[nodes[i,b]] = v[nodes[i,b]] + f[b]", "y[nodes[i,b],b] = y[nodes[i,b],b] - 2*f[b]", "y[i,b] = f[b]")}
    {one("", "", "v[0] = v[0] + f[1]", "v[near[i]] = v[near[i]] + t*d[0] - f[2]", "v[near[i]] = f[0]")}
    end"""
    return ["{[k]: 0<=k<2}"], text


def sample(rng):
    def one(*options):
        return rng.choice(options)

    (domains, text), dtype = one(_rows, _boxes, _cells)(one), np.dtype(one("f4", "f8", "f8", "i4"))
    space = one(lp.auto, lp.AddressSpace.PRIVATE, lp.AddressSpace.LOCAL)
    held = {"d": (3,), "f": (3,), "r": (), "t": ()}
    args = [
        lp.GlobalArg(name, np.int32 if name in INDICES else dtype, shape, is_input=True)
        for name, shape in SHAPES.items()
    ]
    args += [
        lp.TemporaryVariable(n, dtype, shape, space)
        for n, shape in held.items()
        if f"    {n}{'[' if shape else ' ='}" in text
    ]
    short = [f"{{[{name}]: 0<={name}<3}}" for name in "abcez" if f"{name}]" in text]
    written = {line.strip().partition("[")[0] for line in text.splitlines()}
    args = [arg.copy(is_output=arg.name in written) if arg.name in SHAPES else arg for arg in args]
    kernel = lp.make_kernel(
        ["{[i]: 0<=i<n}", *domains, *short],
        text,
        [*args, lp.ValueArg("n", np.int32)],
        seq_dependencies=True,
        lang_version=(2018, 2),
    )
    family = "float" if dtype.kind == "f" else "integer"
    return Mesh(kernel, f"{dtype}, {space}{text}", None, family, dict.fromkeys("xywv", dtype), ["n"], "n", [], set(), 0)


KERNELS["batches"] = sample


class Finite(Sample):
    """With no infinities and no negative zeros, which `fold_tables` need not keep."""

    def inputs(self, sizes, data, seed):
        rng, data = np.random.default_rng(seed), "special" if data == "infinite" else data
        return {name: self._array(rng, name, (sizes["n"], 4), data) + 0.0 for name in self.dtypes}


def quadrature(rng):
    """A loop over the rows of constant tables. Many are not linear, or pass values from one iteration to the next."""

    def one(*options):
        return rng.choice(options)

    def rarely(usual, *others):
        return one(*others) if rng.random() < 0.12 else usual

    text = f"""
    for i
    g = x[i,0] - 1
    f[z] = {one("0", "x[i,z]")}
    {rarely("for q" + chr(10) + "r = g", "r = g" + chr(10) + "for q")}
    {rarely("t = 0", "t = g", "t = T[q,1]", "t = r")}
    d[c] = {one("0", "U[q,c]*g", "T[q,3-c] - x[i,c]")}
    for a
    t = t + T[q,a]*{rarely("x[i,a]", "(x[i,a] - g)", "x[i,q]", "t", "a", "d[a]")}
    {rarely("d[a] = d[a] + U[q,a]*2", "d[1] = d[1] + T[q,a]", "d[a] = d[a] + t", "d[a] = g", "r = T[q,a]")}
    end
    r = r + {one("U[q,0]*t - g*t", "t + sum(k, U[q,k]*x[i,3-k])", "d[2]*g + t", "(-t)")}
    {rarely("", "t = t + g", "r = 2*t")}
    for e
    {one("f[e] = f[e]", "f[3-e] = f[3-e]", "y[i,e] = y[i,e]", "f[0] = f[0]")} + U[q,e]*{rarely("t", "t*t", "f[1]", "g")}
    {one("", "f[e] = f[e] - T[q,e]*d[e]", "y[i,e] = y[i,e] + x[i,e]*d[3-e]", "y[i,1] = y[i,1] + t*T[q-1,2]")}
    end
    {one("", "f[2] = f[2] + r*g")}
    end
    y[i,b] = y[i,b] + f[b]{rarely("", " + t")}
    end"""
    dtype, numbers = np.dtype(one("f4", "f8")), np.random.default_rng(rng.randrange(1000))
    args = [lp.GlobalArg("x", dtype, "n,4"), lp.GlobalArg("y", dtype, "n,4", is_input=True), lp.ValueArg("n", np.int32)]
    args += [lp.TemporaryVariable(name, dtype, (4,) * (name in "df")) for name in "dfgrt"]
    for name in "TU":
        values = numbers.integers(-2, 3, (4, 4)).astype(dtype)
        args.append(
            lp.TemporaryVariable(name, dtype, (4, 4), lp.AddressSpace.GLOBAL, initializer=values, read_only=True)
        )
    short = [f"{{[{name}]: 0<={name}<4}}" for name in "abcez" + "k" * ("sum(k" in text)]
    domains = ["{[i]: 0<=i<n}", "{[q]: 1<=q<4}", *short]
    kernel = lp.make_kernel(domains, text, args, seq_dependencies=True, lang_version=(2018, 2))
    return Finite(kernel, f"{dtype}{text}", None, "float", dict.fromkeys("xy", dtype), ["n"], "n", [], set(), 0)


KERNELS["quadrature"] = quadrature


@drawn(1, home="quadrature")
def fold_tables(d):
    d.do("fold_tables", d.one("q", "q", d.loop()))


@drawn(1, home="batches")
def keep_private(d):
    d.do("keep_private", *d.one((), (), (d.some(d.s._knl.temporary_variables),)))
    if d.one(False, True):
        d.do("vectorize", d.loop(), width=d.one(2, 4))


@drawn(2, home="batches")
def atomic(d):
    insn = d.statement(lambda insn: update_of(insn) and insn.assignee_name in d.case.dtypes)
    d.do("atomic", insn.assignee_name)
    if tags := d.one({}, {"outer": "g.0"}, {"outer": "g.0", "inner": "l.0"}, {"inner": "vec"}):
        d.short(d.among(insn.within_inames), **tags)


@drawn(2, home="batches")
def partial_totals(d):
    insn = d.statement(lambda insn: update_of(insn) and insn.within_inames - names_in(insn.assignee))
    iname = d.among(insn.within_inames - names_in(insn.assignee))
    d.short(iname, inner=d.one("vec", "vec", "ilp"))
    d.do("partial_totals", f"{iname}_outer", f"{iname}_inner")
