import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw

pytestmark = pytest.mark.devices("native", "opencl")

LOOPS = "{[x,r,i,j,e]: 0<=x,r<3 and 0<=i,j<5 and 0<=e<n}"


def grad():
    shapes = {"jac": "3,3,n", "mat": "3,5,5", "vec": "5,n", "out": "3,5,n"}
    return schedule(LOOPS, "out[x,i,e] = sum((r,j), jac[x,r,e]*mat[r,i,j]*vec[j,e])", shapes)


def div():
    shapes = {"jac": "3,3,n", "mat": "3,5,5", "vec": "3,5,n", "out": "5,n"}
    return schedule(LOOPS, "out[i,e] = sum((x,r,j), jac[x,r,e]*mat[r,i,j]*vec[x,j,e])", shapes)


def einsums(subscripts, vec):
    for n in (0, 1, 11):
        arrays = {"jac": numbers(3, 3, n), "mat": numbers(3, 5, 5), "vec": numbers(*vec, n)}
        yield arrays, {"out": np.einsum(subscripts, *arrays.values())}


def maths(s):
    return [str(insn.expression) for insn in s.kernel.default_entrypoint.instructions]


def test_the_cheapest_sum_goes_innermost():
    assert maths(grad().hoist()) == ["reduce(sum, [r], jac[x, r, e]*simul_reduce(sum, [j], mat[r, i, j]*vec[j, e]))"]
    assert "simul_reduce(sum, [x], jac[x, r, e]*vec[x, j, e])" in maths(div().hoist())[0]
    assert "simul_reduce(sum, [j], mat[r, i, j]*vec[x, j, e])" in maths(div().hoist("j"))[0]


def test_an_inner_sum_is_computed_once_for_all_directions(device):
    s = grad().hoist().split("e", 4, outer="g.0", inner="vec").register_tile(i=2).tag(x="ilp")
    s = s.precompute("j", "r", name="part").tag(part_r="ilp", r="unr")
    assert "x" not in s.kernel.default_entrypoint.id_to_insn["part"].within_inames
    agrees(s, quickest(device), *einsums("xre,rij,je->xie", (5,)))


@pytest.mark.parametrize(
    "recipe",
    [
        lambda s: s.split("e", 4, outer="g.0", inner="vec").precompute("sum(x, vec*jac)", "r,j,e_inner"),
        lambda s: (
            s.split("e", 4, outer="g.0", inner="l.0")
            .tag(i="l.1")
            .precompute("x", "r,j,e_inner", name="u")
            .tag(u_j="l.1")
        ),
    ],
)
def test_private_and_shared_tables(device, recipe):
    agrees(recipe(div().hoist()), quickest(device), *einsums("xre,rij,xje->ie", (3, 5)))


def test_rules_and_parts_of_products(device):
    statements = "f(q) := exp(x[q]/4)\ny[i] = sum(j, a[i,j]*f(j)*x[j]*w[j]*0.5f)"
    s = schedule("{[i,j]: 0<=i<n and 0<=j<7}", statements, {"a": "n,7", "x": "7", "w": "7", "y": "n"})
    s = s.split("j", 4).precompute("w[j]*x[j]", "j_outer,j_inner").precompute("f", "j_outer,j_inner")
    assert "exp" not in maths(s)[-1] and "w[" not in maths(s)[-1]
    a, (x, w) = numbers(5, 7), numbers(2, 7)
    agrees(s, quickest(device), ({"a": a, "x": x, "w": w}, {"y": a @ (np.exp(x / 4) * x * w) / 2}))


def test_a_table_of_small_integers_holds_their_products(device):
    s = schedule("{[i,j]: 0<=i,j<2}", "y[i,j] = x[i]*x[i] + j", {"x": ("2", "i1"), "y": ("2,2", "i4")})
    agrees(s.precompute("x*x"), quickest(device), ({"x": np.int8([100, -3])}, {"y": [[10000, 10001], [9, 10]]}))


def test_an_empty_sum_stays_zero(device):
    s = schedule("{[i,k]: 0<=i<n and 0<=k<i}", "y[i] = sum(k, c[i]*x[k]/d[i])", dict.fromkeys("cdxy", "n")).hoist()
    assert maths(s)[0].count("simul_reduce(sum, [k], x[k])") == 1
    c, d, x = np.float32([[np.inf, 2, 3], [0, 4, 2], [2, 4, 8]])
    agrees(s, quickest(device), ({"c": c, "d": d, "x": x}, {"y": [0, 1, 9]}))


@pytest.mark.filterwarnings("ignore:.*changes nothing")
@pytest.mark.parametrize(
    ("statements", "kind"),
    [
        ("y = sum(k, c[0]*x[k])", np.int8),
        ("y = max(k, c[0]*x[k])", np.float32),
        ("<> t = c[k]\ny = sum(k, t*x[k])", np.float32),
    ],
)
def test_factors_that_must_stay(statements, kind):
    s = schedule("{[k]: 0<=k<9}", statements, {"c": "9", "x": ("9", kind), "y": ""})
    assert maths(s.hoist()) == maths(s)


def test_refusals():
    with pytest.raises(lw.Error, match="i is not the loop of a reduction"):
        grad().hoist("i")
    with pytest.raises(lw.Error, match=r"computes no 'jac\+vec'.* are: j, r"):
        grad().precompute("jac+vec")
    with pytest.raises(lw.Error, match="is not an expression"):
        grad().precompute("jac[")
    with pytest.raises(lw.IllegalStep, match="loop e has to move inside the copy, and needs a constant length"):
        grad().hoist().precompute("j", "e")
    rows = schedule("{[i,k]: 0<=i<4 and 0<=k<=i}", "y[i] = 2*sum(k, x[k])", {"x": "4", "y": "4"})
    with pytest.raises(lw.IllegalStep, match="involve loop i"):
        rows.precompute("k")


@pytest.mark.parametrize("what", ["sqrt(i)", "1.0/(i + 1)"])
def test_a_table_of_integers_fractions_is_as_precise_as_its_statement(device, what):
    s = schedule("{[i,j]: 0<=i<n and 0<=j<3}", f"y[i,j] = x[j]*({what})", {"x": "3", "y": "n,3"}, np.float64)
    found = s.precompute(what).compile(quickest(device))(x=np.ones(3), n=9)["y"]
    np.testing.assert_allclose(found[:, 0], eval(what, {"i": np.arange(9), "sqrt": np.sqrt}), rtol=1e-15)


def test_nothing_is_read_ahead_of_a_loop_over_an_empty_array(device, capfd):
    s = schedule("{[i]: 0<=i<n}", "y[i] = w[i] / (2*w[0])", {"w": "n", "y": "n"}).precompute("2*w[0]")
    w = np.arange(1, 5, dtype=np.float32)
    agrees(s, quickest(device), ({"w": w}, {"y": w / 2}), ({"w": w[:0]}, {"y": w[:0]}))
    assert "Invalid read" not in capfd.readouterr().err
