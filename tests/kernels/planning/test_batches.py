"""Recipes and steps for loops over particles and cells."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.backends.opencl.oclgrind import simulator
from loopwright.common.errors import StepError
from loopwright.kernels.planning.derived import derive

CPU = Device(name="AVX2", target="c", compute_units=4, vector_bytes=32, vector_registers=16)
RNG = np.random.default_rng(0)
TABLE = RNG.random((5, 3))
LOCAL = lp.AddressSpace.LOCAL


def made(domains, text, shapes, *more, **options):
    """`shapes` has those of doubles, and in pairs those of integers."""
    args = [
        lp.GlobalArg(name, *((np.int32, *shape) if isinstance(shape, tuple) else (np.float64, shape)))
        for name, shape in shapes.items()
    ]
    return lp.make_kernel(domains, text, [*args, *more, ...], lang_version=(2018, 2), **options)


def assembly(power=2):
    """A callee with local temporaries, a table and an empty piece of C, between a gather and a scatter."""
    steps = "t = t*t\nt = t + 1\nt = 2*t\nt = t - 2\n" * (power == 2)
    local = lp.make_function(
        "{[q,a,b]: 0<=q<5 and 0<=a,b<3}",
        [
            f"for q\nt = 0\nt = t + table[q,a]*w[a]\n{steps}A[b] = A[b] + table[q,b]*t\nend",
            lp.CInstruction("", "", read_variables=frozenset(["A", "w"]), within_inames_is_final=True),
        ],
        [
            lp.GlobalArg("A", np.float64, 3, is_input=True, is_output=True),
            lp.GlobalArg("w", np.float64, 3),
            lp.TemporaryVariable("t", np.float64, (), LOCAL),
            lp.TemporaryVariable("table", np.float64, TABLE.shape, LOCAL, initializer=TABLE, read_only=True),
        ],
        name="element",
        seq_dependencies=True,
        lang_version=(2018, 2),
    )
    text = """
    for cell
        <float64> given[i] = u[nodes[cell,i]]
        <float64> found[z] = 0
        [o]: found[o] = element([o]: found[o], [g]: given[g])
        v[nodes[cell,k]] = v[nodes[cell,k]] + found[k]
    end"""
    domains = ["{[cell]: 0<=cell<n}", *(f"{{[{name}]: 0<={name}<3}}" for name in "izogk")]
    kernel = lp.merge([made(domains, text, {"u": "m", "v": "m", "nodes": ("n,3",)}, seq_dependencies=True), local])
    nodes, u, v = RNG.integers(0, 7, (37, 3), np.int32), RNG.random(7), RNG.random(7)
    added = np.bincount(nodes.ravel(), (power * (u[nodes] @ TABLE.T) ** power @ TABLE).ravel(), 7)
    return kernel, {"n": 100_000, "m": 20_000}, {"nodes": nodes, "u": u, "v": v}, {"v": v + added}


def linear_assembly():
    return assembly(1)


def boxes():
    """The particles of a box meet those of the boxes on its list. Some boxes and some lists are empty."""
    text = """
    for box
        <> low = start[box]
        <> high = start[box+1]
        <> listed = lists[box]
        <> unlisted = lists[box+1]
        for t
            <float64> acc[z] = 0
            for k
                <> first = start[near[k]]
                <> last = start[near[k]+1]
                for s
                    <> d[c] = x[c,t] - x[c,s]
                    <> r = 0 if s == t else rsqrt(d[0]*d[0] + d[1]*d[1])
                    acc[0] = acc[0] + r
                    acc[1] = acc[1] + r*d[0]
                end
            end
            y[o,t] = acc[o]
        end
    end"""
    domains = ["{[box]: 0<=box<n}", "{[c,z,o]: 0<=c,z,o<2}", "{[t]: low<=t<high}", "{[k]: listed<=k<unlisted}"]
    shapes = {"x": "2,m", "y": "2,m", "start": ("n+1",), "lists": ("n+1",), "near": ("l",)}
    kernel = made([*domains, "{[s]: first<=s<last}"], text, shapes, seq_dependencies=True)
    counts, meets = np.array([3, 0, 270, 1, 9, 5]), (RNG.random((6, 6)) < 0.6) & (np.arange(6) != 4)[:, None]
    home, x = np.repeat(np.arange(6), counts), RNG.random((2, counts.sum()))
    d = x[:, :, None] - x[:, None]
    r = (meets[home][:, home] & (d[0] != 0)) / np.hypot(d[0] + (d[0] == 0), d[1])
    indices = {"start": np.cumsum([0, *counts]), "lists": np.cumsum([0, *meets.sum(1)]), "near": meets.nonzero()[1]}
    inputs = {"x": x} | {name: values.astype(np.int32) for name, values in indices.items()}
    return kernel, {"n": 1000, "m": 30_000, "l": 27_000}, inputs, {"y": np.array([r.sum(1), (r * d[0]).sum(1)])}


def tagged_boxes():
    kernel, *rest = boxes()
    return lp.split_iname(kernel, "box", 4, outer_tag="g.0"), *rest


def rows():
    """Each particle has a list of its own, and pushes back on those that are on it."""
    text = """
    for i
        <> first = start[i]
        <> last = start[i+1]
        <float64> e = 0
        for j
            <> d[c] = x[near[j],c] - x[i,c]
            f[i,a] = f[i,a] + d[a]*d[0]
            f[near[j],b] = f[near[j],b] - d[b]*d[0]
            e = e + d[1]
        end
        energy[i] = e
    end"""
    shapes = {"x": "n,2", "f": "n,2", "energy": "n", "start": ("n+1",), "near": ("m",)}
    domains = ["{[i]: 0<=i<n}", "{[j]: first<=j<last}", "{[a,b,c]: 0<=a,b,c<2}"]
    counts = np.array([9, 0, 4, 1, 13])
    own, near, x = np.repeat(np.arange(5), counts), RNG.integers(0, 5, 27, np.int32), RNG.random((5, 2))
    d, f = x[near] - x[own], np.ones((5, 2))
    np.add.at(f, own, d * d[:, :1])
    np.add.at(f, near, -d * d[:, :1])
    inputs = {"x": x, "f": np.ones((5, 2)), "near": near, "start": np.cumsum([0, *counts], dtype=np.int32)}
    expected = {"f": f, "energy": np.bincount(own, d[:, 1], 5)}
    return made(domains, text, shapes, seq_dependencies=True), {"n": 50_000, "m": 2_000_000}, inputs, expected


def planned(make, device, rank):
    kernel, sizes, inputs, expected = make()
    plain = lw.Schedule(kernel, sizes, device)
    recipe = derive(plain)[rank]
    params = next(start for start in recipe.starts(plain) if start.get("groups") != 1)
    assert not [note for note in recipe.notes(params) if "could not" in note]
    return recipe.name, recipe.schedule(plain, **params), (inputs, expected)


@pytest.mark.parametrize(
    ("make", "rank", "name", "step"),
    [
        (assembly, 0, "batches_cell_copies", "fission"),
        (linear_assembly, 1, "batches_cell_folded_copies", "fold_tables"),
        (assembly, 1, "batches_cell", "atomic"),
        (boxes, 0, "batches_t", "tag"),
        (tagged_boxes, 0, "batches_t", "from_zero"),
        (tagged_boxes, 1, "totals_s", "partial_totals"),
        (rows, 0, "totals_j_copies", "partial_totals"),
    ],
)
def test_cpu_plans_use_vectors_and_cores(device, make, rank, name, step):
    found, s, case = planned(make, CPU, rank)
    assert found == name
    assert step in [each.name for each in s.steps]
    assert "lw_double4" in s.code("c") or "lw_double8" in s.code("c")
    assert "g.0" in {str(tag) for iname in s._knl.inames.values() for tag in iname.tags}
    agrees(s, device, case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "where"), [(linear_assembly, "cuda-cpu"), (tagged_boxes, "oclgrind"), (rows, "oclgrind")]
)
def test_gpu_plans_use_work_items(make, where):
    _, s, case = planned(make, "sm_80", int(make is linear_assembly))
    assert "threadIdx" in s.code("cuda")
    try:
        device = simulator() if where == "oclgrind" else where
    except lw.Error as error:
        pytest.skip(str(error))
    agrees(s, device, case)


def test_sums_that_share_a_loop_and_an_array_need_no_order(device):
    text = """
    <> t = x[j] - x[i]
    y[0,i] = simul_reduce(sum, j, t) {inames=i}
    y[1,i] = simul_reduce(sum, j, t*t) {inames=i}"""
    kernel = made("{[i,j]: 0<=i,j<n}", text, {"x": "n", "y": "2,n"})
    s, x = lw.Schedule(lp.set_options(kernel, enforce_variable_access_ordered="no_check")), RNG.random(7)
    t = x - x[:, None]
    agrees(s.vectorize("i", width=4), device, ({"x": x}, {"y": [t.sum(1), (t * t).sum(1)]}))


def test_lanes_take_turns_where_subscripts_repeat(device):
    s = schedule(
        "{[i]: 0<=i<n}", "h[at[i]] = h[at[i]] + 2*x[i] - x[i]*x[i]", {"h": "3", "x": "n", "at": ("n", np.int32)}
    )
    x, at = numbers(11), np.array([0, 0, 0, 0, 1, 2, 1, 1, 2, 2, 0], np.int32)
    inputs = {"x": x, "at": at, "h": np.ones(3, np.float32)}
    agrees(s.vectorize("i", width=4), device, (inputs, {"h": 1 + np.bincount(at, 2 * x - x * x)}))


def test_reciprocal_roots_of_eight_doubles_are_within_rounding(device):
    s = schedule("{[i]: 0<=i<n}", "y[i] = rsqrt(x[i])", {"x": "n", "y": "n"}, np.float64).vectorize("i", width=8)
    odd = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -1, 5e-324, 1e-40, 1e39, 1e308])
    mixed = np.where(RNG.random(800) < 0.1, RNG.choice(odd, 800), 2.0)
    x = np.concatenate([np.exp(RNG.uniform(-90, 90, 8000)), mixed, np.repeat(4.0 ** np.arange(-50, 50), 8)])
    found = s.compile(device)(x=x)["y"]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, (1 / np.sqrt(x.astype(np.longdouble))).astype(float), rtol=4.5e-16)
    np.testing.assert_array_equal(found[-800:], x[-800:] ** -0.5)


def total_of(update):
    shapes = {"x": "n", "y": "2", "at": ("1", np.int32)}
    return schedule("{[j]: 0<=j<n}", update, shapes, seq_dependencies=True).split("j", 4, inner="ilp")


@pytest.mark.parametrize(
    "update",
    ["y[0] = y[0] + x[j]\ny[1] = y[1]*x[j]", "y[at[0]] = y[at[0]] + x[j] {if=x[j]>0}", "y[j%2] = y[j%2] + x[j]"],
)
def test_what_is_no_plain_total_gets_no_parts(update):
    with pytest.raises(lw.IllegalStep):
        total_of(update).partial_totals("j_outer", "j_inner")


@pytest.mark.parametrize(
    ("make", "step", "error", "reason"),
    [
        (rows, lambda s: s.vectorize("i", width=4), lw.IllegalStep, "its lanes would differ"),
        (rows, lambda s: s.partial_totals("j", "a"), StepError, "a vector loop"),
        (rows, lambda s: s.atomic("energy"), StepError, "has no update"),
        (rows, lambda s: s.atomic("e"), lw.IllegalStep, "not in global memory"),
        (rows, lambda s: s.keep_private("f"), StepError, "no written temporary 'f'"),
        (boxes, lambda s: s.tag(box="g.0"), lw.IllegalStep, "assume_independent"),
    ],
)
def test_refusals(make, step, error, reason):
    with pytest.raises(error, match=reason):
        step(lw.Schedule(make()[0]))


def test_a_half_that_is_rounded_in_memory_cannot_be_private():
    half = lp.TemporaryVariable("t", np.float16, (4,), lp.AddressSpace.GLOBAL)
    with pytest.raises(lw.IllegalStep, match="half precision"):
        lw.Schedule(made("{[i]: 0<=i<4}", "t[i] = x[i]\ny[i] = t[i]", {"x": "4", "y": "4"}, half)).keep_private("t")


def test_a_temporary_that_items_share_cannot_be_private():
    text = "t[i] = x[i] {id=fill}\ny[i] = t[3-i] {dep=fill}"
    kernel = made("{[i]: 0<=i<4}", text, {"x": "4", "y": "4"}, lp.TemporaryVariable("t", np.float64, (4,), LOCAL))
    with pytest.raises(lw.IllegalStep, match="different copies"):
        lw.Schedule(lp.tag_inames(kernel, "i:l.0")).keep_private()
