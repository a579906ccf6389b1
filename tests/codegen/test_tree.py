"""The tree, and the printers alone: from nodes to text."""

import math

import numpy as np
import pytest

from loopwright.backends.program import Launch
from loopwright.codegen import tree as t
from loopwright.codegen.lower.values import literal
from loopwright.codegen.printers.alignment import divisor
from loopwright.codegen.printers.c import C
from loopwright.codegen.printers.cuda import Cuda
from loopwright.codegen.printers.opencl import OpenCL

F4, F8, I4, U8 = map(np.dtype, ("f4", "f8", "i4", "u8"))
each_printer = pytest.mark.parametrize("printer", [OpenCL, Cuda, C])


def source(printer, make, value):
    """A file whose one function is ``out = value;``."""
    launch = Launch(name="f", arguments=(), groups=("1",), items=(1,))
    body = [make(t.Assign, make(t.Name, "out"), value)]
    empty = {"parameters": (), "variables": {}, "loaded_ahead": frozenset(), "tables": (), "slots": ()}
    function = t.Function(launch=launch, scratch_bytes=1, body=body, nodes=make, **empty)
    none = t.UserCode(language="opencl", preambles=(), has_statements=False, words=frozenset(), type_names={})
    flags = {"user_code": none, "needs_wide_indices": False}
    return printer(t.Module(arguments=(), functions=[function], launches=(launch,), **flags)).source()


def index(make, constant=0, **weights):
    return make(t.Index, tuple((make(t.Name, name), weight) for name, weight in weights.items()), constant)


def test_equal_nodes_are_one_object_and_others_are_not():
    make = t.Nodes()

    def times(number):
        return make(t.Binary, "*", make(t.Name, "a"), literal(number, F4))

    assert times(math.nan) is times(math.nan)
    assert times(0.1) is times(float(np.float32(0.1)))
    assert times(0.0) is not times(-0.0)


@each_printer
def test_parentheses_stand_where_the_tree_needs_them(printer):
    make = t.Nodes()
    a, b, c = (make(t.Name, name) for name in "abc")
    cases = {
        "a - b - c": make(t.Binary, "-", make(t.Binary, "-", a, b), c),
        "a + (b + c)": make(t.Binary, "+", a, make(t.Binary, "+", b, c)),
        "(a + b) * c": make(t.Binary, "*", make(t.Binary, "+", a, b), c),
        "-(-a)": make(t.Unary, "-", make(t.Unary, "-", a)),
        "(a & b) < c": make(t.Compare, "<", make(t.Binary, "&", a, b), c),
        "a * (2 * i - j - 1)": make(t.Binary, "*", a, index(make, -1, j=-1, i=2)),
        "(a ? b : c) ? b : c": make(t.Conditional, make(t.Conditional, a, b, c), b, c),
    }
    for text, node in cases.items():
        assert f" out = {text};\n" in source(printer, make, node)


@pytest.mark.parametrize(
    ("number", "dtype", "text"),
    [
        (0.1, F4, "0.1f"),
        (0.1, F8, "0.1"),
        (-0.0, F4, "(-0.0f)"),
        (1e300, F4, "(INFINITY)"),
        (math.nan, F8, "((double) NAN)"),
        (-(2**31), I4, "(-2147483647 - 1)"),
        (2**64 - 1, U8, "18446744073709551615ul"),
    ],
)
def test_literals(number, dtype, text):
    printed = source(Cuda, t.Nodes(), literal(number, dtype))
    assert f" out = {text};\n" in printed
    assert ("#define INFINITY" in printed) == (not math.isfinite(number) or number == 1e300)


@each_printer
def test_a_long_sum_needs_no_deep_recursion(printer):
    make = t.Nodes()
    total = make(t.Name, "a")
    for number in range(3000):
        total = make(t.Binary, "+", total, t.Integer(number))
    assert " + 2998 + 2999;" in source(printer, make, total)
    assert t.identifiers_in([t.If(make(t.Name, "b"), [total])]) == {"a", "b"}


def test_what_divides_an_index():
    make = t.Nodes()

    def found(term, weight, constant):
        return divisor(make(t.Index, ((term, weight),), constant), {"n": 4})

    assert divisor(index(make), {}) == 0
    assert divisor(index(make, 4, i=8), {}) == 4
    assert divisor(index(make, n=1, i=-8), {"n": 4}) == 4
    assert found(make(t.Binary, "*", index(make, m=1), index(make, j=1)), 1, 8) == 1
    assert found(make(t.Binary, "*", index(make, n=1), index(make, 6, i=2)), 1, 0) == 8
    assert found(make(t.Group, make(t.Binary, ">>", index(make, i=2), index(make, 1))), 4, 8) == 4
