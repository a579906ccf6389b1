"""Small schedules that between them pass through every part of the generator. Their sources and keys are pinned."""

import json
from pathlib import Path

import loopy as lp
import numpy as np
from stepping import schedule

import loopwright as lw


def library_pins():
    return json.loads((Path(__file__).parent / "stored" / "digests-1.json").read_bytes())


def library_schedule(pin):
    return lw.Schedule.from_json(lw.kernels.get(pin["kernel"], **pin["settings"]).schedule(), json.dumps(pin["steps"]))


def _product():
    domains = ["{[i,j]: 0<=i<m and 0<=j<n}", "{[l]: 0<=l<k}"]
    return schedule(domains, "c[i,j] = sum(l, a[i,l]*b[l,j])", {"a": "m,k", "b": "k,n", "c": "m,n"})


def register_tile():
    s = _product().split("j", 4, names="vector,lane").vectorize("lane").split("i", 2, outer="g.0", inner="ilp")
    return s.look_ahead("b", "l", 2).bypass_cache("c")


def pipelined():
    s = _product().split("i", 4, inner="l.1").split("j", 8, outer="g.0", inner="l.0").split("l", 6, names="slab,step")
    s = s.prefetch("a", "i_inner,step", transpose=True, width=2).prefetch("b", "step,j_inner", width=2)
    return s.pipeline("slab", 2).resident_groups(2)


def group_reduction():
    s = schedule("{[i]: 0<=i<n}", "y = sum(i, x[i]*x[i])", {"x": "n", "y": None}, np.float64)
    return s.grid_stride("i", 4, 8)


def masks():
    statements = ["y[i] = x[at[i]] if x[i] > 0 else -1e40", "z[at[i]] = sqrt(x[n - 1 - i]) {if=at[i] % 3 == 0}"]
    s = schedule("{[i]: 0<=i<n}", statements, {"at": ("n", "i4"), "x": "n", "y": "n", "z": "n"})
    return s.assume_independent("z").vectorize("i", width=2)


def complex_and_half():
    shapes = {"z": ("n", "c8"), "h": ("2*n", "f2"), "y": ("n", "c8")}
    return schedule("{[i]: 0<=i<n}", "y[i] = exp(z[i]) / z[i]**2 + h[2*i]", shapes).vectorize("i", width=4)


def integers():
    statements = [
        "y[i] = (a[i] // b[i] + a[i]**b[i] << 2) ^ ~minimum(a[i], i // 3)",
        "z[i] = a[i] < 0 or b[(i*i) % n] > 0",
    ]
    return schedule("{[i]: 0<=i<n}", statements, {"a": "n", "b": ("n", "i1"), "y": "n", "z": ("n", "?")}, np.int64)


def atomics():
    totals = [lp.GlobalArg(name, kind, shape=4, for_atomic=True) for name, kind in (("h", "f4"), ("count", "i8"))]
    knl = lp.make_kernel(
        "{[i]: 0<=i<n}",
        ["h[at[i]] = fmax(h[at[i]], x[i]) {atomic}", "count[at[i]] = count[at[i]] + 1 {atomic}"],
        [*totals, lp.GlobalArg("at", "i4", shape="n"), lp.GlobalArg("x", "f4", shape="n"), ...],
        lang_version=(2018, 2),
    )
    return lw.Schedule(knl).split("i", 4, outer="g.0", inner="l.0")


def host_loop():
    statements = """
        for t
            b[i] = w[0]*a[i - 1] + w[1]*a[i + 1]    {id=step, dep=*}
            ... gbarrier                            {id=wait, dep=step}
            a[j] = b[j]                             {id=back, dep=wait}
            ... gbarrier                            {dep=back}
        end
        """
    table = lp.TemporaryVariable(
        "w",
        shape=(2,),
        initializer=np.array([0.25, np.inf], "f4"),
        read_only=True,
        address_space=lp.AddressSpace.GLOBAL,
    )
    arguments = [lp.GlobalArg("a,b", "f4", shape="n"), table, ...]
    knl = lp.make_kernel("{[t,i,j]: 0<=t<steps and 1<=i,j<n - 1}", statements, arguments, lang_version=(2018, 2))
    return lw.Schedule(knl).split("i", 8, outer="g.0", inner="l.0").split("j", 8, outer="g.0", inner="l.0")


def sparse_rows():
    knl = lp.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: first<=j<last}"],
        "for i\n <> first = rows[i]\n <> last = rows[i + 1]\n y[i] = sum(j, a[j]*x[columns[j]])\nend",
        [lp.GlobalArg("a,x", "f4", shape=None), lp.GlobalArg("columns", "i4", shape=None), ...],
        lang_version=(2018, 2),
    )
    return lw.Schedule(lp.add_dtypes(knl, {"rows": "i4"})).split("i", 16, outer="g.0", slabs=(0, 1))


SCHEDULES = {
    make.__name__: make
    for make in (
        register_tile,
        pipelined,
        group_reduction,
        masks,
        complex_and_half,
        integers,
        atomics,
        host_loop,
        sparse_rows,
    )
}
