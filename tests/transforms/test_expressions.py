import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw

NESTED = "y[e,i] = sum(k, a[i,k] * sum(j, b[k,j] * x[e,j]))"
LOOPS = ["{[e]: 0<=e<n}", "{[i,k,j]: 0<=i,k,j<6}"]
ODD = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1.5])


def maths(s):
    return [str(insn.expression) for insn in s._flat.instructions]


def nested(statements=NESTED, dtype=np.float64, n=5000, **options):
    return schedule(LOOPS, statements, {"x,y": "n,6", "a,b": "6,6"}, dtype, {"n": n}, **options)


def same_bits(s, plain, device, **inputs):
    found, expected = (each.compile(device)(**inputs) for each in (s, plain))
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name)
        np.testing.assert_array_equal(*(np.signbit(each[values == 0]) for each in (found[name], values)), err_msg=name)


def test_simplify_keeps_what_special_values_would_show(device):
    text = """
    y[0,i] = 0.0 + 1.0*x[i] + 0.0 + 0.0
    y[1,i] = 0.0*x[i] + 1*x[i]
    y[2,i] = sum(k, 0.0 + x[i])
    y[3,i] = 1 / (0.0 + x[i])
    y[4,i] = sum(l, 1 / (0.0 + x[i]))
    y[5,i] = x[i] if i < 6 else x[0]
    """
    plain = schedule("{[i,k,l]: 0<=i<6 and 0<=k,l<2}", text, {"x": "6", "y": "6,6"}, np.float64, seq_dependencies=True)
    s = plain.simplify()
    assert maths(s) == [
        "x[i] + 0.0",
        "0.0*x[i] + x[i]",
        "reduce(sum, [k], x[i])",
        "1 / (0.0 + x[i])",
        "reduce(sum, [l], 1 / (0.0 + x[i]))",
        "x[i]",
    ]
    same_bits(s, plain, device, x=ODD)


def test_simplify_keeps_a_number_that_widens_its_neighbours():
    shapes = {"a,b": ("n", np.int32), "x": ("n", np.float32), "y,z": ("n", np.float64)}
    s = schedule("{[i]: 0<=i<n}", "y[i] = 1.0*a[i]*b[i]\nz[i] = 1.0*x[i]*x[i]", shapes)
    with pytest.warns(lw.IdleStepWarning):
        s.simplify()


@pytest.mark.parametrize(
    ("index", "simpler"),
    [
        ("((0 + f*10 + e*1) % 40) // 1", "10*f + e"),
        ("(10*f + e) // 10", "f"),
        ("(10*f + e + 20) % 10", "e"),
        ("e + at[e] % 1", "e"),
        ("(10*f + e) % 30", None),
        ("(e - 1) % 10", None),
        ("at[e] % 40", None),
    ],
)
def test_simplify_drops_the_divisions_that_bounds_decide(index, simpler):
    shapes = {"x": "40", "y": "4,10", "at": ("10", np.int32)}
    s = schedule("{[f,e]: 0<=f<4 and 0<=e<10}", f"y[f,e] = 1*x[{index}]", shapes).simplify()
    assert maths(s) == [f"x[{simpler}]"] if simpler else "%" in maths(s)[0]


def test_an_inner_sum_is_computed_once(device):
    s = nested().share()
    assert maths(s)[1] == "reduce(sum, [k], a[i, k]*y_part[e, k])"
    a, b = numbers(6, 6, dtype="f8"), numbers(6, 6, dtype="f8").T.copy()
    xs = [numbers(n, 6, dtype="f8") for n in (0, 1, 11)]
    agrees(s, device, *(({"a": a, "b": b, "x": x}, {"y": x @ b.T @ a.T}) for x in xs))
    again = lw.Schedule.from_json(nested(n=1), s.to_json())
    assert again.code("c") == s.code("c")
    assert "share(sizes={'n': 5000})" in s.to_python().replace('"', "'")


@pytest.mark.filterwarnings("ignore::loopwright.IdleStepWarning")
def test_what_is_cheaper_to_recompute_is_not_stored():
    def is_stored(s, **options):
        return bool(s.share(**options).program("c").temporaries)

    assert is_stored(nested())
    assert not is_stored(nested(n=2))
    assert not is_stored(nested(), tiled="i")
    assert not is_stored(nested("y[e,i] = sum((k,j), a[i,k] * b[k,j] * x[e,j])"))
    pairs = "y[i,j] = sum(k, exp(x[i] - x[k]) * w[k,j])"  # The table would be far larger than any array.
    assert not is_stored(schedule("{[i,k,j]: 0<=i,k<n and 0<=j<8}", pairs, {"x": "n", "y,w": "n,8"}, sizes={"n": 9999}))


def test_statements_share_a_value_whatever_their_loops_are_called(device):
    def kernel(second):
        text = f"y[i] = 2*sum(k, a[i,k]*(x[k] + 0.0))\nz[j] = x[j] + sum(l, {second})"
        return schedule("{[i,j,k,l]: 0<=i,j,k,l<n}", text, {"a": "n,n", "x,y,z": "n"}, sizes={"n": 500})

    s, a, x = kernel("a[j,l]*(x[l] + 0.0)").share(), numbers(7, 7), numbers(7)
    assert maths(s)[1:] == ["2*y_part[i]", "x[j] + y_part[j]"]
    agrees(s, device, ({"a": a, "x": x}, {"y": 2 * a @ x, "z": x + a @ x}))
    for other in ("a[l,j]*(x[l] + 0.0)", "a[j,l]*(x[l] + 0.5)", "a[j,l]*(x[j] + 0.0)"):
        with pytest.warns(lw.IdleStepWarning):
            kernel(other).share()


def test_statements_in_one_loop_share_a_scalar(device):
    s = schedule("{[i]: 0<=i<n}", "y[i] = 2*sqrt(x[i])\nz[i] = 1 + sqrt(x[i])", {"x,y,z": "n"}).share()
    assert maths(s) == ["sqrt(x[i])", "2*y_part", "1 + y_part"]
    x = np.arange(9, dtype="f4")
    agrees(s.vectorize("i", width=4), device, ({"x": x}, {"y": 2 * x**0.5, "z": 1 + x**0.5}))


def test_a_value_is_not_shared_across_a_write():
    text = "y[i] = sqrt(x[i])\nx[i] = 2*x[i]\nz[i] = sqrt(x[i])"
    with pytest.warns(lw.IdleStepWarning):
        schedule("{[i]: 0<=i<n}", text, {"x,y,z": "n"}, seq_dependencies=True).share()


def test_a_shared_gather_stays_under_its_condition(device):
    text = "y[e,i] = sum(k, a[i,k] * x[at[e,k]]) if has[e] else 7"
    shapes = {"a": "6,6", "x": "n", "y": "n,6", "at": ("n,6", np.int32), "has": ("n", np.int8)}
    s = schedule(["{[e]: 0<=e<n}", "{[i,k]: 0<=i,k<6}"], text, shapes, sizes={"n": 5000}).share()
    assert maths(s)[0].endswith("if has[y_part_dim_0] else 0")
    a, x, has = numbers(6, 6), numbers(3), np.int8([1, 0, 1])
    at = np.where(has[:, None], np.arange(18).reshape(3, 6) % 3, 2**31 - 1).astype(np.int32)
    y = np.where(has[:, None], x[at % 3] @ a.T, 7)
    agrees(s, device, ({"a": a, "x": x, "at": at, "has": has}, {"y": y}))


def test_a_value_from_empty_loops_reads_nothing(device):
    text = "y[i] = x[i] * sum(k, w[k] * x[0]) + sum(l, exp(x[l]) * x[i])"
    loops = ["{[i]: 0<=i<n}", "{[k]: 0<=k<m}", "{[l]: 2<=l<n}"]
    s = schedule(loops, text, {"x,y": "n", "w": "m"}, sizes={"n": 900, "m": 900}).share()
    assert any(math.startswith("reduce(sum, [k], w[k]*x[0]) if ") for math in maths(s))
    assert "y_part_0" in s._flat.temporary_variables
    for n in (0, 1, 5):
        x, w = numbers(n), numbers(3)
        agrees(s, device, ({"x": x, "w": w}, {"y": x * (w.sum() * x[:1].sum() + np.exp(x[2:]).sum())}))


def test_factors_are_regrouped_only_where_rounding_may_change():
    text, options = "y[e,i] = sum(k, x[e,0] * a[i,k] * exp(x[e,k]))", lp.Options(allow_fp_reordering=False)
    assert maths(nested(text).share())[1] == "reduce(sum, [k], a[i, k]*y_part[e, k])"
    assert maths(nested(text, options=options).share())[1] == "reduce(sum, [k], x[e, 0]*a[i, k]*y_part[e, k])"


def test_a_shared_sum_wraps_around_as_it_did(device):
    shapes = {"x": ("n,6", np.int32), "b": ("6,6", np.int32), "a": ("6,6", np.int64), "y": ("n,6", np.int64)}
    plain = schedule(LOOPS, NESTED, shapes, sizes={"n": 5000})
    big = np.full((6, 6), 2**30 + 1, np.int32)
    same_bits(plain.share(), plain, device, a=numbers(6, 6, dtype="i8"), b=numbers(6, 6, dtype="i4"), x=big)


def products(second="z[j] = sum(l, a[j,l]*v[l])", bound="n"):
    loops = ["{[i,k]: 0<=i,k<n}", f"{{[j,l]: 0<=j<n and 0<=l<{bound}}}"]
    shapes = {"a,b": "n,n", "u,v,y,z": "n"}
    return schedule(loops, f"y[i] = sum(k, a[i,k]*u[k])\n{second}", shapes, sizes={"n": 2000}, seq_dependencies=True)


def test_batched_products_share_their_loops(device):
    s = products().batch("y,z")
    assert s._flat.all_inames() == {"i", "k"}
    assert products("z[j] = sum(l, b[j,l]*v[l])").batch("y,z")._flat.all_inames() == {"i", "k"}
    a, u, v = numbers(9, 9), numbers(9), numbers(9)[::-1].copy()
    inputs = {"a": a, "b": a, "u": u, "v": v}
    agrees(s.vectorize("k", width=4).register_tile(i=2), device, (inputs, {"y": a @ u, "z": a @ v}))


@pytest.mark.parametrize(
    ("s", "step", "message"),
    [
        (products("z[j] = sum(l, a[j,l]*y[l])"), lambda s: s.batch("y,z"), "uses y"),
        (products(bound="n - 1"), lambda s: s.batch("y,z"), "different bounds"),
        (products("z[j] = a[j,l]"), lambda s: s.batch("y,z"), "no reduction"),
        (products(), lambda s: s.batch("y"), "at least two"),
        (products(), lambda s: s.share("q"), "statement 'q'"),
        (products(), lambda s: s.share(sizes={"n": 0.5}), "an integer"),
        (products(), lambda s: s.share(sizes={"m": 5}), "size 'm'"),
    ],
)
def test_refusals(s, step, message):
    with pytest.raises(lw.Error, match=message):
        step(s)
