"""A kernel's own names never meet those of C, of its libraries or of the generated code."""

import loopy as lp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stepping import numbers, schedule
from toolchains import COMPILERS, each

import loopwright as lw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning"), each(*COMPILERS)]

OF_C = "y0 y1 j0 gamma index signbit sinf memcpy main I INFINITY NAN i386 linux typeof"
OURS = "lw arguments counters groups scratch threads range g0 g1 g2 l0 l1 left task job launch run size_div values"


@pytest.mark.parametrize("has_own_c", [False, True])
def test_arrays(build, has_own_c):
    """A statement in C brings in math.h, whose macros the other kernels may use as names."""
    names, x = f"{OF_C} {OURS} {'' if has_own_c else 'M_PI HUGE_VAL FP_NAN'}".split(), numbers(9)
    statements = [f"{name}[i] = exp(x[i]) + {number}" for number, name in enumerate(names)]
    statements += [lp.CInstruction([], "(void) sqrt(2.0);")] * has_own_c
    s = schedule("{[i]: 0<=i<n}", statements, dict.fromkeys(["x", *names], "n"))
    found = build(s if has_own_c else s.vectorize("i", width=4))(x=x)
    assert_allclose([found[name] for name in names], np.exp(x) + np.arange(len(names))[:, None], rtol=1e-6)


def test_sizes(build):
    sizes = {name: number + 1 for number, name in enumerate([*OURS.split(), "index", "floor_div", "long"])}
    domains = ["{[i,j]: 0<=i<5 and 0<=j<3}", *(f"{{[k{name}]: 0<=k{name}<{name}}}" for name in sizes)]
    statements = [f"y[{row}, i, j] = sum(k{name}, x[(k{name} - i) // 2 % 2])" for row, name in enumerate(sizes)]
    s = schedule(domains, statements, {"x": "2", "y": f"{len(sizes)},5,3"})
    s = s.split("i", 2, outer="g.0", inner="l.0").split("j", 2, outer="g.1", inner="l.1")
    found = build(s)(x=np.ones(2, "f4"), **sizes)["y"]
    assert_array_equal(found, np.broadcast_to(np.reshape(list(sizes.values()), (-1, 1, 1)), found.shape))


@pytest.mark.parametrize("name", ["main", "exp", "lw_run", "_kernel"])
def test_the_kernel(build, name):
    s, x = schedule("{[i]: 0<=i<n}", "y[i] = exp(x[i])", {"x": "n", "y": "n"}, name=name), numbers(5)
    assert_allclose(build(s)(x=x)["y"], np.exp(x), rtol=1e-6)


def test_a_function_that_no_library_has_is_named(build):
    call = lp.CInstruction([], "extern void nonesuch(void); nonesuch();")
    with pytest.raises(lw.Error, match=r"calls what no library has .*nonesuch"):
        build(schedule("{[i]: 0<=i<n}", ["y[i] = 1", call], {"y": "n"}))(n=1)
