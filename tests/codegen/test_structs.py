"""Structs and OpenCL's vector types, inside a kernel."""

import loopy as lp
import numpy as np
import pytest
from loopy.target.opencl import vec
from numpy.testing import assert_array_equal
from stepping import numbers, quickest, schedule

import loopwright as lw

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")

POINT = np.dtype([("x", "f4"), ("y", "f4")])
BODY = np.dtype([("kind", "i1"), ("mass", "f8"), ("at", POINT), ("wave", "c8"), ("long", "i2", (3,))], align=True)


def each_width(s, width):
    return s.vectorize("i", width=width) if width > 1 else s


@pytest.mark.devices("native", "opencl", "emulator")
@pytest.mark.parametrize("width", [1, 4])
def test_members_copies_and_temporaries(device, width):
    statements = """
    for i
        body = a[i if a[i].kind > 0 else 0]
        body.mass = body.mass + body.at.y / 2
        b[i] = body
        b[i].wave = 1j * a[i].wave
        y[i] = a[i].at.x * body.kind
    end
    """
    args = [lp.GlobalArg("a,b", BODY, shape="n"), lp.TemporaryVariable("body", BODY, shape=()), ...]
    s = lw.Schedule(lp.make_kernel("{[i]: 0<=i<n}", statements, args, seq_dependencies=True, lang_version=(2018, 2)))
    a = np.zeros(7, BODY)
    a["kind"], a["mass"], a["at"]["x"], a["at"]["y"] = numbers(4, 7)
    a["wave"], a["long"] = numbers(7, dtype="c8"), numbers(7, 3)
    b = a[np.where(a["kind"] > 0, np.arange(7), 0)]
    b["mass"], b["wave"] = b["mass"] + b["at"]["y"] / 2, 1j * a["wave"]
    found = each_width(s, width).compile(quickest(device))(a=a)
    assert_array_equal(found["b"], b)
    assert_array_equal(found["y"], a["at"]["x"] * b["kind"])


@pytest.mark.devices("native", "opencl", "emulator")
@pytest.mark.parametrize("width", [1, 2])
def test_arithmetic_on_vector_types(device, width):
    statements = [
        "w[i] = 2*v[i] + make_float4(v[i].y, v[i].s0, i, x[i]) * v[0]",
        "y[i] = dot(v[i], v[i] + 1) + (v[i] - v[0]).z",
        "total[i] = sum(j, v[j])",
    ]
    shapes = {"x": "n", "y": "n", **dict.fromkeys(["v", "w", "total"], ("n", vec.float4))}
    s = schedule("{[i,j]: 0<=i,j<n}", statements, shapes)
    v, x = numbers(5, 4), numbers(5)
    found = each_width(s, width).compile(quickest(device))(v=v.view(vec.float4)[:, 0], x=x)
    assert_array_equal(found["w"].view("f4").reshape(5, 4), 2 * v + np.c_[v[:, 1], v[:, 0], np.arange(5), x] * v[0])
    assert_array_equal(found["y"], (v * (v + 1)).sum(1) + v[:, 2] - v[0, 2])
    assert_array_equal(found["total"].view("f4"), np.tile(v.sum(0), 5))


def test_a_struct_that_c_would_lay_out_otherwise_is_refused():
    packed = np.dtype([("kind", "i1"), ("mass", "f4")])
    with pytest.raises(lw.Error, match="the member mass of a is not aligned as in C"):
        schedule("{[i]: 0<=i<n}", "y[i] = a[i].mass", {"a": ("n", packed), "y": "n"}).code()


def test_indexof(device):
    args = [lp.GlobalArg("a", "i4", shape=(2, 3), order="F"), lp.GlobalArg("b", "i4", shape=(2, 3), dim_tags="c,vec")]
    statements = ["a[i,j] = indexof(a[i,j])", "c[i,j] = indexof_vec(b[i,j]) + 100*indexof(b[i,j])"]
    knl = lp.make_kernel("{[i,j]: 0<=i<2 and 0<=j<3}", statements, [*args, ...], lang_version=(2018, 2))
    found = lw.Schedule(knl).compile(device)(a=np.zeros((2, 3), "i4", order="F"), b=np.zeros((2, 3), "i4"))
    assert_array_equal([found["a"], found["c"]], [[[0, 2, 4], [1, 3, 5]], [[0, 1, 2], [103, 104, 105]]])
