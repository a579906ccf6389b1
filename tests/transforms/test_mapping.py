import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw

pytestmark = pytest.mark.devices("native", "opencl")

SIZES = (0, 1, 7, 131, 1009)


def dot(**options):
    return schedule("{[i]: 0<=i<n}", "out = sum(i, x[i]*y[i])", {"x": "n", "y": "n", "out": ""}, **options)


def dots():
    for n in SIZES:
        x, y = numbers(2, n)
        yield {"x": x, "y": y}, {"out": x @ y}


def gemv():
    return schedule("{[i,k]: 0<=i<m and 0<=k<n}", "y[i] = sum(k, a[k,i]*x[k])", {"a": "n,m", "x": "n", "y": "m"})


def gemvs():
    for m, n in [(1, 1), (5, 0), (0, 3), (37, 101), (16, 32)]:
        a, x = numbers(n, m), numbers(n)
        yield {"a": a, "x": x}, {"y": x @ a}


@pytest.mark.parametrize(
    "recipe",
    [
        lambda s: s.split("i", 4, inner="l.0").reduce_across_groups("i_outer"),
        lambda s: s.grid_stride("i", 3, 4, block=4).vectorize("i_inner"),
        lambda s: s.chunks("i", 4, 1, multiple=8).vectorize("i_inner", width=8),
    ],
)
def test_dot(device, recipe):
    s = recipe(dot(sizes={"n": 500}))
    assert len(s.program().launches) == 2
    agrees(s, device, *dots())


def test_the_order_of_the_steps_does_not_matter(device):
    def across(s):
        return s.split("k", 16).reduce_across_groups("k_outer", axis=0)

    def rows(s):
        return s.split("i", 8, outer="g.1", inner="vec")

    early, late = rows(across(gemv())), across(rows(gemv()))
    assert early.code() == late.code()
    assert early.program().launches[1].groups != ("1",)
    assert "float8" in early.code().split("__kernel")[2]
    agrees(early, device, *gemvs())


def test_loopy_runs_both_launches(queue):
    s = gemv().split("i", 4, outer="g.1", inner="l.0").split("k", 16).reduce_across_groups("k_outer")
    a, x = numbers(37, 9), numbers(37)
    _, (y,) = s.kernel.executor(queue.context)(queue, a=a, x=x)
    np.testing.assert_array_equal(y, x @ a)


def test_split_k_with_a_tile_and_a_panel(device):
    shapes = {"a": "m,l", "b": "l,n", "c": "m,n"}
    s = schedule("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}", "c[i,j] = c[i,j] + sum(k, a[i,k]*b[k,j])", shapes)
    s = s.split("k", 8).reduce_across_groups("k_outer", 1).split("j", 4, outer="g.0", inner="vec")
    s = s.register_tile(i=2).pack("b", "k_inner,j_inner")
    cases = [(numbers(m, k), numbers(k, n), numbers(m, n)) for m, n, k in [(1, 1, 1), (3, 5, 0), (7, 13, 29)]]
    agrees(s, device, *[({"a": a, "b": b, "c": c}, {"c": c + a @ b}) for a, b, c in cases])


def test_several_statements_and_reductions(device):
    statements = """
        <> w = 2*v[i]
        <> total = simul_reduce(sum, k, w*z[k])
        p[i] = total + w
        q[i] = v[i]*simul_reduce(sum, k, z[k]*z[k]) + simul_reduce(max, k, real(z[k]))
        """
    s = schedule("{[i,k]: 0<=i<m and 0<=k<n}", statements, {"v": "m", "z": "n", "p": "m", "q": "m"}, np.complex64)
    s = s.tag(i="g.1").grid_stride("k", 3, 1)
    assert len(s.program().launches) == 2
    cases = [(numbers(m, dtype="c8"), numbers(n, dtype="c8")) for m, n in [(1, 1), (5, 23)]]
    expected = [{"p": 2 * v * (z.sum() + 1), "q": v * (z @ z) + z.real.max()} for v, z in cases]
    agrees(s, device, *zip([{"v": v, "z": z} for v, z in cases], expected, strict=True))


def test_two_loops_of_a_triangular_sum_in_half_precision(device):
    shapes = {"a": ("n,3", np.float16), "y": "n"}
    s = schedule("{[i,k,r]: 0<=i<n and 0<=k<i and 0<=r<3}", "y[i] = sum((k,r), a[k,r])", shapes)
    s = s.split("k", 8).reduce_across_groups("k_outer").reduce_across_groups("r", 1)
    arrays = [np.full((n, 3), 30001, np.float16) for n in (1, 9, 17)]
    agrees(s, device, *[({"a": a}, {"y": 3.0 * float(a[0, 0]) * np.arange(len(a))}) for a in arrays])


@pytest.mark.parametrize(
    "recipe",
    [lambda s: s.grid_stride("i", 3, 4, block=2).vectorize("i_inner"), lambda s: s.chunks("i", 3, 4)],
)
def test_every_iteration_runs_once(device, recipe):
    s = recipe(schedule("{[i]: 0<=i<n}", "x[i] = x[i] + i + 1", {"x": "n"}, sizes={"n": 100}))
    agrees(s, device, *[({"x": numbers(n)}, {"x": numbers(n) + np.arange(n) + 1}) for n in SIZES])


def test_cache_hints_stay_in_the_first_launch(device):
    s = gemv().split("k", 16).reduce_across_groups("k_outer").split("i", 16).reorder("i_outer", "k_inner", "i_inner")
    agrees(s.look_ahead("a", "i_outer"), device, *gemvs())


def test_the_planned_chunk_is_recorded():
    s = dot(sizes={"n": 1000}).chunks("i", 4, 2, multiple=16)
    assert dict(s.steps[0].kwargs)["length"] == 128
    assert lw.Schedule.from_json(dot().kernel, s.to_json()).code() == s.code()


def test_refusals():
    with pytest.raises(lw.Error, match="i is not the loop of a reduction"):
        gemv().reduce_across_groups("i")
    with pytest.raises(lw.IllegalStep, match=r"loop i is on g\.0 already"):
        gemv().tag(i="g.0").reduce_across_groups("k")
    with pytest.raises(lw.Error, match="axis is 0, 1 or 2, not 3"):
        gemv().reduce_across_groups("k", 3)
    with pytest.raises(lw.IllegalStep, match="groups must be at least 1"):
        dot().grid_stride("i", 0, 4)
    with pytest.raises(lw.Error, match="depends on n"):
        dot().chunks("i", 2, 2)
    solve = schedule("{[i,k]: 0<=k<i<n}", "x[i] = x[i] - sum(k, a[i,k]*x[k])", {"a": "n,n", "x": "n"})
    with pytest.raises(lw.IllegalStep, match="reads x"):
        solve.reduce_across_groups("k")
    statements = "<> t = 1\ny = sum(k, t*x[k])\nt = 2\nz = t"
    reused = schedule("{[k]: 0<=k<n}", statements, {"x": "n", "y": "", "z": ""}, seq_dependencies=True)
    with pytest.raises(lw.IllegalStep, match="reads t"):
        reused.reduce_across_groups("k")
    nested = schedule("{[i,k]: 0<=i,k<n}", "y = max(i, sum(k, a[i,k]))", {"a": "n,n", "y": ""})
    with pytest.raises(lw.IllegalStep, match="lies inside another"):
        nested.reduce_across_groups("k")
