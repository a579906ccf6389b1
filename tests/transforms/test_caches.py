import itertools

import loopy as lp
import numpy as np
import pytest
from pymbolic import evaluate
from stepping import agrees, numbers, schedule

import loopwright as lw

pytestmark = pytest.mark.devices("native", "opencl")


def tiled(rows=5, depth=3):
    shapes = {"a": f"{rows},{depth}", "b": f"{depth},n", "c": f"{rows},n"}
    s = schedule(f"{{[i,j,l]: 0<=i<{rows} and 0<=j<n and 0<=l<{depth}}}", "c[i,j] = sum(l, a[i,l]*b[l,j])", shapes)
    s = s.vectorize("j", width=16).split("j_outer", 2, names="strip,column", inner="ilp")
    return s.register_tile(i=2).reorder("strip", "i_outer")


def hinted(s, array, **values):
    """The elements that the hints for `array` name in one iteration of the outer loop."""
    hints = [insn for insn in s.kernel.default_entrypoint.instructions if isinstance(insn, lp.CInstruction)]
    for tile, step in itertools.product(range(s.extent("i_outer")), range(s.extent("l"))):
        point = values | {"i_outer": tile, "l": step}
        for hint in hints:
            if f"({array}," in hint.code and all(evaluate(test, point) for test in hint.predicates):
                yield evaluate(hint.iname_exprs[0][1], point)


@pytest.mark.parametrize(("rows", "depth"), [(6, 3), (2, 7), (8, 1)])
def test_each_line_of_the_later_block_is_named_once(rows, depth):
    s = tiled(rows, depth).look_ahead("b,c", "strip", 2)
    for array, height in (("b", depth), ("c", rows)):
        lines = [1000 * row + 32 * (3 + 2) + column for row in range(height) for column in (0, 16)]
        assert sorted(hinted(s, array, n=1000, strip=3)) == lines


def test_hints_past_the_end_change_nothing(device):
    a, b = numbers(5, 3), numbers(3, 37)
    agrees(tiled().look_ahead("b,c", "strip", 1000), device, ({"a": a, "b": b}, {"c": a @ b}))


def test_an_output_needs_no_declared_type(device):
    s = schedule("{[i]: 0<=i<n}", "y[i] = 2*x[i]", {"x": "n"}).split("i", 32).look_ahead("y", "i_outer")
    agrees(s, device, ({"x": numbers(37)}, {"y": 2 * numbers(37)}))


def test_what_has_no_known_future_is_refused():
    with pytest.raises(lw.Error, match="column is not a sequential loop"):
        tiled().look_ahead("b", "column")
    s = schedule("{[i]: 0<=i<n}", "y[i] = x[at[i]]", {"x": "n", "y": "n", "at": ("n", np.int32)})
    with pytest.raises(lw.IllegalStep, match="subscript of x is not linear"):
        s.look_ahead("x", "i")


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 8), (np.float64, 2), (np.complex64, 4), (np.int32, 2)])
def test_stores_past_the_cache_land_at_every_alignment(device, dtype, width):
    shapes = {"x": ("m,n", dtype), "y": ("m,n", dtype)}
    s = (
        schedule("{[i,j]: 0<=i<m and 0<=j<n}", "y[i,j] = 3*x[i,j]", shapes)
        .vectorize("j", width=width)
        .bypass_cache("y")
    )
    assert ("nontemporal" in s.code()) == (width * np.dtype(dtype).itemsize >= 16)
    x = np.arange(9 * 37).reshape(9, 37).astype(dtype)
    agrees(s, device, ({"x": x}, {"y": 3 * x}))


def test_only_outputs_can_bypass_the_cache():
    with pytest.raises(lw.Error, match="b must be an argument that the kernel writes"):
        tiled().bypass_cache("b")


def test_an_array_with_a_vector_axis_has_no_strides_to_look_along():
    s = schedule("{[i,j]: 0<=i<n and 0<=j<4}", "y[i,j] = x[i,j]", {"x": "n,4", "y": "n,4"})
    with pytest.raises(lw.Error, match="known type and layout"):
        lw.Schedule(lp.tag_array_axes(s.kernel, "x", "c,vec")).look_ahead("x", "i")
