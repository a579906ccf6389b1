"""Division, literals and their types are loopy's, except where docs/loopy.md says that we are more exact."""

import loopy as lp
import numpy as np
import pymbolic.primitives as p
import pytest
from loopy.symbolic import parse
from numpy.testing import assert_allclose, assert_array_equal
from stepping import schedule

import loopwright as lw
from loopwright.ir.arithmetic import drops_fraction, explicit
from loopwright.ir.linear import substituted
from loopwright.ir.value_types import Types

a = np.array([7, -9, 20, 2_000_000_001, -2_000_000_000], "i4")
b = np.array([2, 4, -8, 3, 7], "i4")
q = np.array([2**62 + 1, -(2**61) - 3, 5, 0, 9], "i8")
u = np.array([0, 3, 3_000_000_000, 4_294_967_295, 11], "u4")
x = np.array([0.1, 0.7, 1, 7, 0.3], "f4")
y = np.array([1e-3, 3, 0.9, 1e8, 1.1], "f4")
i = np.arange(5)
INPUTS = {"a": a, "b": b, "q": q, "u": u, "x": x, "y": y}
A, U, X, Y = a.astype("i8"), u.astype("i8"), x.astype("f8"), y.astype("f8")


def cut(top, bottom):
    return np.sign(top) * np.sign(bottom) * (abs(top) // abs(bottom))


AS_LOOPY = [
    ("i4", "(a[i] / b[i]) * b[i]", cut(a, b) * b),
    ("i4", "a[i] - 4*(a[i] / 4)", np.fmod(a, 4)),
    ("i8", "q[i] / b[i] / 3", cut(cut(q, b), 3)),
    ("i4", "(7 / 2) * b[i] + (b[i] / 3.0) * 3", 3 * b + cut(b, 3) * 3),
    ("i4", "((i + 3) / 2) * 2", (i + 3) // 2 * 2),
    ("i4", "(b[i] / 3) * y[0] * 10000", (cut(b, 3).astype("f4") * (y[0] * np.float32(10000))).astype("i4")),
    ("i4", "2*fmax(b[i] / 3, 0)", (2 * np.maximum(b / 3, 0)).astype("i4")),
    ("i4", "1 if b[i] / 3 > 0 else 0", b > 0),
    ("f8", "a[i] / b[i]", a / b),
    ("f8", "x[i] / 3", X / 3),
    ("f8", "x[i] - y[i]", X - Y),
    ("f8", "2*x[i]*y[i]", 2 * X * Y),
    ("f8", "x[i]*y[i]", x * y),
    ("f8", "4*a[i] + 1", 4.0 * A + 1),
    ("f8", "3*a[i]*b[i]", 3.0 * A * b),
    ("f8", "u[i] - 1", U - 1.0),
    ("f8", "(3 if b[i] > 0 else 5) * x[i]", np.where(b > 0, 3, 5) * X),
    ("i8", "u[i] + 4000000000", U + 4_000_000_000),
    ("i8", "b[i]*(-2147483648)", b.astype("i8") * -(2**31)),
    ("i4", "1 if b[i]*(-2147483648) < 0 else 0", b > 0),
    ("i4", "(b[i] + -2147483648) % 3", (b + np.int32(-(2**31))) % 3),
    ("i8", "((u[i] >> 1) * 2654435761) % 1000", (U >> 1) * 2654435761 % 1000),
    ("i8", "q[i] + (u[i] + u[i] + q[3])", q + 2 * U),
    ("i8", "q[i] + (a[i] + a[i] + q[3])", q + 2 * A),
    ("i8", "u[i] - 5", u - np.uint32(5)),
    ("i8", "u[i] + b[i]", u + b.astype("u4")),
    ("i8", "b[i] / 3 + u[0]", cut(b, 3).astype("u4")),
    ("i8", "(u[i] + i) >> 1", (u + i.astype("u4")) >> 1),
    ("i8", "a[i] >> (u[i] & 3)", a >> (u & 3).astype("i4")),
    ("i4", "1 if x[i] > 0.1 else 0", X > 0.1),
    ("i4", "1 if x[i] >= 0.7 else 0", X >= 0.7),
    ("i4", "1 if 0.3 >= x[i] else 0", X <= 0.3),
    ("i4", "1 if x[i] == 0.1 else 0", X == 0.1),
    ("f4", "1 if x[i]*10.1 < 7.07 else 0", X * 10.1 < 7.07),
    ("f4", "floor(x[i] / 0.1)", np.floor(X / 0.1)),
]

MORE_EXACT = [
    ("i4", "0.5*b[i] + b[i]/4", (0.75 * b).astype("i4")),
    ("i8", "q[i] - u[i]", q - U),
    ("i8", "abs(b[i]) - 5", abs(b) - 5),
    ("i4", "1 if b[i] < u[i] else 0", b < U),
    ("f8", "sqrt(i)", np.sqrt(i)),
    ("f8", "b[i]**-1", 1 / b),
]


def kernel_of(cases):
    statements = [f"out{at}[i] = {text}" for at, (_, text, _) in enumerate(cases)]
    shapes = {name: ("5", value.dtype) for name, value in INPUTS.items()}
    return schedule("{[i]: 0<=i<5}", statements, shapes | {f"out{at}": ("5", case[0]) for at, case in enumerate(cases)})


def compare(found, cases):
    for at, (kind, text, expected) in enumerate(cases):
        if kind[0] == "f":
            assert_allclose(found[f"out{at}"], np.broadcast_to(expected, 5), rtol=1e-15, err_msg=text)
        else:
            assert_array_equal(found[f"out{at}"], expected, err_msg=text)


@pytest.mark.devices("native", "opencl", "emulator")
@pytest.mark.parametrize("width", [1, 4])
def test_values(device, width):
    s = kernel_of(cases := AS_LOOPY + MORE_EXACT)
    compare((s.vectorize("i", width=width) if width > 1 else s).compile(device)(**INPUTS), cases)


def test_loopy_gives_the_same(queue):
    knl = lp.set_options(kernel_of(AS_LOOPY).kernel, return_dict=True)
    compare(knl.executor(queue.context)(queue, **INPUTS)[1], AS_LOOPY)


def test_the_constants_of_c(device):
    args = [lp.GlobalArg("y", "f8", shape=())]
    s = lw.Schedule(lp.make_kernel("{:}", "y = M_LN2 + M_2_PI + FLT_EPSILON", args, lang_version=(2018, 2)))
    assert_allclose(s.compile(device)()["y"], np.log(2) + 2 / np.pi + 2**-23, rtol=1e-15)


def test_a_name_that_looks_like_a_constant_keeps_its_type(device):
    s = schedule("{[i]: 0<=i<5}", ["<> INT_t = INT_x[i]", "<> t = INT_t", "out[i] = t"], {"INT_x": "5", "out": "5"})
    assert_array_equal(s.compile(device)(INT_x=x)["out"], x)


def test_floats_are_multiplied_from_the_left_on_request(device):
    s = schedule("{[i]: 0<=i<5}", "out[i] = x[i]*y[i]*y[i]*1e30", dict.fromkeys(["x", "y", "out"], "5"))
    run = lw.Schedule(lp.set_options(s.kernel, allow_fp_reordering=False)).compile(device)
    small = x * np.float32(1e-20)
    assert_array_equal(run(x=small, y=y)["out"], small * y * y * np.float32(1e30))


def test_a_complex_quotient_has_the_wider_precision(device):
    s = schedule("{[i]: 0<=i<5}", "out[i] = z[i] / w[i]", {"z": ("5", "c16"), "w": ("5", "c8"), "out": ("5", "c16")})
    z, w = X + 1j, (y + 1j * x).astype("c8")
    assert_allclose(s.compile(device)(z=z, w=w)["out"], z / w.astype("c16"), rtol=1e-14)


def test_a_float_among_the_parameters_of_a_domain_is_no_size(device):
    args = [lp.ValueArg("by", "f4"), lp.GlobalArg("out", "f4", shape=2)]
    knl = lp.make_kernel("[by] -> {[i]: 0<=i<2}", "out[i] = floor(by) + i", args, lang_version=(2018, 2))
    assert_array_equal(lw.Schedule(knl).compile(device)(by=-0.75)["out"], [-1, 0])


def test_single_precision_stays_single():
    s = schedule("{[i]: 0<=i<n}", "y[i] = exp(-0.1*x[i]) + i/3 if x[i] > 0.1 else 2*i", {"x": "n", "y": "n"})
    assert "double" not in s.code()


@pytest.mark.parametrize(("text", "result", "dtype"), [("a[0]*b[0] + 1", "i4", "i4"), ("2*x[0] + 0.1", "f4", "f4")])
def test_what_needs_no_cast_is_left_alone(text, result, dtype):
    expr = parse(text)
    found = explicit(Types(kernel_of(AS_LOOPY).kernel.default_entrypoint, {}), expr, np.dtype(result))
    assert found.expr is expr
    assert found.dtype == dtype


def test_which_numbers_loopy_would_cut_short():
    texts = ["0.5*x", "x + (2.5 if c else 1)", "2.0*x", "floor(0.5*x)", "1 if x > 0.5 else 0"]
    assert [drops_fraction(parse(text)) for text in texts] == [True, True, False, False, False]


def test_substitution_keeps_a_float_apart_from_an_equal_integer():
    first, second = substituted((parse("i + 1"), parse("i + 1.0")), {"i": p.Variable("j")})
    assert (repr(first.children[1]), repr(second.children[1])) == ("1", "1.0")
