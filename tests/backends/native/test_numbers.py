"""Maths functions, half precision, complex numbers and integer division in C, against NumPy."""

import functools

import native_kernels
import numpy as np
import pytest
from native_kernels import CHUNK, FUNCTIONS, WIDTHS, in_lanes
from numpy.testing import assert_allclose, assert_array_equal
from stepping import schedule
from toolchains import COMPILERS, each

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning", "ignore::RuntimeWarning"),
]

ODD = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -2.5, 3, -7, 1e-30, 1e30, -1e30]


def check_maths(function, dtype):
    drawn = np.random.default_rng(0).uniform(-1, 1, (2, 4 * CHUNK)) * np.repeat([1, 3, 8, 20], CHUNK)
    x, y = np.hstack([np.reshape(np.meshgrid(ODD, ODD), (2, -1)), drawn]).astype(dtype)
    limits = np.finfo(dtype)
    for (call, exact), found in zip(FUNCTIONS.items(), function(x=x, y=y)["out"], strict=True):
        expected = exact(x.astype("f8"), y.astype("f8")).astype(dtype)
        is_from_scipy = dtype == "f8" and ("erf" in call or "gamma" in call)  # Which is the less accurate.
        atol = limits.eps if is_from_scipy else limits.tiny
        assert_allclose(found, expected, rtol=1e-13 if is_from_scipy else 5 * limits.eps, atol=atol, err_msg=call)


@each(*COMPILERS)
@pytest.mark.parametrize("width", [1, *WIDTHS])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_function_at_every_width(build, dtype, width):
    check_maths(build(native_kernels.maths(dtype, width)), dtype)


@each("gcc-sse2", "neon")
@pytest.mark.parametrize(("dtype", "width"), [("f4", 4), ("f8", 4)])
def test_every_function_with_narrow_registers(build, dtype, width):
    check_maths(build(native_kernels.maths(dtype, width)), dtype)


def assert_same_bits(found, expected):
    """Any NaN stands for any other."""
    is_number, bits = ~np.isnan(expected), f"u{expected.itemsize}"
    assert_array_equal(np.isnan(found), ~is_number)
    assert_array_equal(found[is_number].view(bits), expected[is_number].view(bits))


@each("gcc", "clang", "gcc-sse2", "clang-sse2", "neon")
@pytest.mark.parametrize("width", [1, *WIDTHS])
def test_every_half_is_read_exactly_and_stores_round_to_even(build, width):
    every = np.arange(1 << 16).astype("u2").view("f2")
    rising = np.append(every[:0x7C00].astype("f4"), np.float32(65536))
    ties = (rising[:-1] + rising[1:]) / 2
    x = np.hstack([rising, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.array([*ODD, 1e-45], "f4")])
    x = np.hstack([x, -x, x[:1]])
    h = np.resize(every, len(x))
    found = build(native_kernels.halves(width))(h=h, x=x)
    assert_same_bits(found["wide"], h.astype("f4"))
    assert_same_bits(found["narrow"], x.astype("f2"))


@each(*COMPILERS, "neon")
@pytest.mark.parametrize(("dtype", "width"), [("c8", 1), ("c8", 16), ("c16", 2), ("c16", 8)])
def test_complex_numbers(build, dtype, width):
    texts = ["a*z[i] + w[i]", "z[i] / w[i]", "conj(z[i])*abs(w[i])", "exp(z[i])", "sqrt(z[i])", "z[i]**3", "log(w[i])"]
    shapes = {"z": "n", "w": "n", "out": f"{len(texts)},n"}
    s = schedule("{[i]: 0<=i<n}", [f"out[{row}, i] = {text}" for row, text in enumerate(texts)], shapes, dtype)
    z, w = np.random.default_rng(0).uniform(-2, 2, (2, 37, 2)).view("c16")[..., 0].astype(dtype)
    found = build(in_lanes(s.with_dtypes({"a": np.dtype(dtype)}), width))(a=0.5 - 2j, z=z, w=w)["out"]
    names = vars(np) | {"a": 0.5 - 2j, "z": z.astype("c16"), "w": w.astype("c16"), "i": ...}
    assert_allclose(found, [eval(text, names) for text in texts], rtol=40 * np.finfo(dtype).eps)


INTEGERS = ("i1", "i4", "u4", "i8", "u8")


@functools.cache
def divisions(width):
    texts = ["a{0}[i] // b{0}[i]", "a{0}[i] % b{0}[i]", "a{0}[i] // c{0}"]
    statements = [f"out{kind}[{row}, i] = {text.format(kind)}" for kind in INTEGERS for row, text in enumerate(texts)]
    lengths = {"a": "n", "b": "n", "out": "3,n"}
    shapes = {name + kind: (length, np.dtype(kind)) for kind in INTEGERS for name, length in lengths.items()}
    s = schedule("{[i]: 0<=i<n}", statements, shapes).with_dtypes({f"c{kind}": np.dtype(kind) for kind in INTEGERS})
    return in_lanes(s, width)


@each(*COMPILERS, "clang-sanitized", "neon")
@pytest.mark.parametrize("width", [1, 4])
def test_integer_division_never_ends_the_process(build, width):
    function, arrays = build(divisions(width)), {}
    for kind in INTEGERS:
        values = np.hstack([np.array([np.iinfo(kind).min, np.iinfo(kind).max], kind), np.arange(-3, 4).astype(kind)])
        arrays[f"a{kind}"], arrays[f"b{kind}"] = (grid.ravel() for grid in np.meshgrid(values, values))
    for divisor in (0, -1):
        scalars = {f"c{kind}": np.array(divisor).astype(kind)[()] for kind in INTEGERS}
        found = function(**arrays, **scalars)
        for kind in INTEGERS:
            a, b = arrays[f"a{kind}"], arrays[f"b{kind}"]
            assert_array_equal(found[f"out{kind}"], [a // b, a % b, a // scalars[f"c{kind}"]], err_msg=kind)


@each(*COMPILERS, "neon")
def test_scalars_of_every_type_arrive_whole(build):
    values = {"i1": -7, "f8": 0.1, "u2": 65535, "c8": 1 - 2j, "b1": True, "i8": -(2**62) - 1, "f2": 0.3, "c16": 0.1j}
    values |= {"u1": 255, "f4": 0.7, "i2": -300, "u8": 2**64 - 1, "u4": 2**32 - 1, "i4": -(2**31)}
    shapes = {f"out{kind}": ("1", np.dtype(kind)) for kind in values}
    s = schedule("{[i]: 0<=i<1}", [f"out{kind}[i] = in{kind}" for kind in values], shapes)
    s = s.with_dtypes({f"in{kind}": np.dtype(kind) for kind in values})
    found = build(s)(**{f"in{kind}": value for kind, value in values.items()})
    assert [found[f"out{kind}"][0] for kind in values] == [np.array(value, kind) for kind, value in values.items()]
