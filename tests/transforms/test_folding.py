"""`fold_tables`, which sums products of constant tables before the kernel runs."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers

import loopwright as lw
from loopwright.common.errors import StepError

A, B = numbers(5, 3, dtype=np.float64), numbers(3, 5, dtype=np.float64).T.copy() * [1, 0, 1]
SUMS = "t = 0\nr = 0\nfor i\nt = t + a[q,i]*u[i]\nr = r + b[q,i]*u[i]\nend\n"
SYMMETRIC = SUMS + "y[j] = y[j] + a[q,j]*g*(g*t + h*r) + b[q,j]*h*(g*t + h*r)"


def made(body, points="0<=q<5", allow_fp_reordering=True):
    arrays = [lp.GlobalArg(name, np.float64, shape) for name, shape in {"u": 5, "y": 3, "m": (3, 3)}.items()]
    tables = [
        lp.TemporaryVariable(name, np.float64, (5, 3), lp.AddressSpace.GLOBAL, initializer=values, read_only=True)
        for name, values in {"a": A, "b": B}.items()
    ]
    scratch = [lp.TemporaryVariable(name, np.float64, (3,) * (name == "d")) for name in "dtr"]
    kernel = lp.make_kernel(
        [f"{{[q]: {points}}}", *(f"{{[{name}]: 0<={name}<3}}" for name in "ijk")],
        f"for q\n{body}\nend",
        [*arrays, *tables, *scratch, lp.ValueArg("g,h", np.float64), ...],
        seq_dependencies=True,
        lang_version=(2018, 2),
    )
    return lw.Schedule(lp.set_options(kernel, allow_fp_reordering=allow_fp_reordering))


def test_products_with_equal_weights_share_a_table(device):
    s = made(SYMMETRIC).fold_tables("q")
    table = s._knl.temporary_variables["y_table"].initializer
    np.testing.assert_array_equal(table, np.stack([A.T @ A, A.T @ B + B.T @ A, B.T @ B], axis=1))
    assert "q" not in s._knl.all_inames()
    u, mixed, run = np.arange(1.0, 6), 2 * A - 3 * B, s.compile(device)
    inputs = {"y": np.ones(3), "m": np.zeros((3, 3)), "g": 2.0, "h": -3.0}
    agrees(s, device, (inputs | {"u": u}, {"y": 1 + mixed.T @ mixed @ u[:3]}))
    for odd in (np.nan, np.inf):  # One table has only zeros for this element.
        assert not np.isfinite(run(**inputs | {"y": np.ones(3), "u": np.array([1, odd, 1, 1, 1])})["y"]).any()


def test_a_matrix_through_a_scratch_array(device):
    body = "d[i] = a[q,i]*g - b[q,2-i]\nm[j,k] = m[j,k] + d[k]*a[q,j]*u[j]\ny[0] = y[0] + d[1]"
    s, u = made(body, "1<=q<5").fold_tables("q"), np.arange(1.0, 6)
    d = (A * 2 - B[:, ::-1])[1:]
    expected = {"m": 1 + u[:3, None] * (A[1:].T @ d), "y": [1 + d[:, 1].sum(), 1, 1]}
    agrees(s, device, ({"u": u, "y": np.ones(3), "m": np.ones((3, 3)), "g": 2.0, "h": 0.0}, expected))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (SUMS + "y[j] = y[j] + (t - g)*(r - g)", "multiplies two sums"),
        (SUMS + "y[j] = y[j] + sin(t)", "is no sum or product"),
        (SUMS + "y[j] = y[j] + t*u[q]", "changes along loop q"),
        (SUMS + "y[j] = y[j] + t {if=g>0}", "has a condition"),
        (SUMS + "y[j] = t", "outlives the loop"),
        (SUMS + "y[j] = y[j] + t\nm[0,0] = m[0,0] + y[0]", "is no sum or product"),
        ("t = 0\nfor i\nt = t + a[q,i]\ny[i] = y[i] + t\nend", "must be set once"),
        ("for i\nt = a[q,i]\nend\ny[j] = y[j] + t", "must be set once"),
        ("t = 0\nfor i\nd[i] = a[q,i]\ny[i] = y[i] + d[2-i]\nend", "must be set once"),
        ("y[j] = y[j] + g", "depends on a constant table"),
    ],
)
def test_refusals(body, reason):
    with pytest.raises(lw.IllegalStep, match=reason):
        made(body).fold_tables("q")


def test_loops_and_options_that_forbid_it():
    with pytest.raises(lw.IllegalStep, match="constant bounds"):
        made(SYMMETRIC, "0<=q<5 and q<n").fold_tables("q")
    with pytest.raises(lw.IllegalStep, match="allow_fp_reordering"):
        made(SYMMETRIC, allow_fp_reordering=False).fold_tables("q")
    with pytest.raises(StepError, match="not that of a reduction"):
        made("y[j] = y[j] + sum(i, a[q,i])").fold_tables("i")
