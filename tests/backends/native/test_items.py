"""Work-groups, work-items and their memory, on CPU threads."""

import loopy as lp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stepping import numbers, schedule
from toolchains import COMPILERS, each

import loopwright as lw

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning"),
    each(*COMPILERS, "gcc-sanitized", "neon"),
]

LOCAL, PRIVATE = lp.AddressSpace.LOCAL, lp.AddressSpace.PRIVATE


def in_order(domains, statements, *variables, **tags):
    """The statements run in the order in which they are written."""
    knl = lp.make_kernel(domains, statements, [*variables, ...], seq_dependencies=True, lang_version=(2018, 2))
    return lw.Schedule(lp.tag_inames(knl, tags))


def array(name, shape, dtype="f4", **options):
    return lp.GlobalArg(name, np.dtype(dtype), shape=shape, **options)


def temporary(name, shape, space, dtype="f4", **options):
    return lp.TemporaryVariable(name, np.dtype(dtype), shape=shape, address_space=space, **options)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_each_point_of_a_grid_is_visited_once(build, axes):
    domain = "{[i,j,k]: 0<=i<l and 0<=j<m and 0<=k<n}"
    s = schedule(domain, "y[i,j,k] = y[i,j,k] + 10000*i + 100*j + k", {"y": "l,m,n"})
    for axis, (iname, items) in enumerate([("k", 3), ("j", 2), ("i", 4)][:axes]):
        s = s.split(iname, items, outer=f"g.{axis}", inner=f"l.{axis}")
    function = build(s)
    for shape in [(1, 1, 1), (9, 5, 7), (29, 13, 50), (9, 1, 2), (4, 0, 3)]:
        i, j, k = np.indices(shape)
        assert_array_equal(function(y=np.ones(shape, "f4"))["y"], 1 + 10000 * i + 100 * j + k)


def test_items_on_three_axes_trade_through_local_memory_and_keep_their_own_values(build):
    statements = """
        for g, a, b, c
            <> own = x[g, a, b, c]
            shared[a, b, c] = 2*own
            ... lbarrier
            y[g, a, b, c] = own + 10*shared[1 - a, 2 - b, 3 - c]
        end
        """
    variables = array("x,y", "n,2,3,4", "c8"), temporary("shared", (2, 3, 4), LOCAL, "c8")
    domain = "{[g,a,b,c]: 0<=g<n and 0<=a<2 and 0<=b<3 and 0<=c<4}"
    s, x = in_order(domain, statements, *variables, g="g.0", a="l.2", b="l.1", c="l.0"), numbers(7, 2, 3, 4, dtype="c8")
    assert_array_equal(build(s)(x=x)["y"], x + 20 * x[:, ::-1, ::-1, ::-1])


def test_private_values_live_through_a_loop_of_barriers(build):
    statements = """
        for g, i
            <> now = x[g, i]
            <> before = 0*now
            for t
                ring[i] = now + before
                ... lbarrier
                before = now
                now = ring[(i + 1) % 5] - t
                ... lbarrier
            end
            y[g, i] = now
        end
        """
    domains = ["{[g,i]: 0<=g<n and 0<=i<5}", "{[t]: 0<=t<steps}"]
    function = build(
        in_order(domains, statements, array("x,y", "n,5"), temporary("ring", (5,), LOCAL), g="g.0", i="l.0")
    )
    now = x = numbers(9, 5)
    before = 0 * x
    for steps in range(5):
        assert_array_equal(function(x=x, steps=steps)["y"], now)
        now, before = np.roll(now + before, -1, axis=1) - steps, now


@pytest.mark.parametrize("length", [3, 1500], ids=["on the stack", "in scratch memory"])
@pytest.mark.parametrize("barrier", ["", "... lbarrier"], ids=["one stretch", "three"])
def test_each_item_has_its_own_copy_of_an_array(build, length, barrier):
    statements = f"""
        for g, i
            held[j] = table[j]
            {barrier}
            held[at[g, i]] = held[at[g, i]] + 100
            {barrier}
            y[g, i] = sum(k, (k % 3 + 1)*held[k])
        end
        """
    initial, at = numbers(length), np.arange(28, dtype="i4").reshape(7, 4) * 53 % length
    variables = [array("at", "n,4", "i4"), array("y", "n,4"), temporary("held", (length,), PRIVATE)]
    variables.append(temporary("table", (length,), PRIVATE, initializer=initial, read_only=True))
    s = in_order(f"{{[g,i,j,k]: 0<=g<n and 0<=i<4 and 0<=j,k<{length}}}", statements, *variables, g="g.0", i="l.0")
    assert_array_equal(build(s)(at=at)["y"], initial @ (np.arange(length) % 3 + 1) + 100 * (at % 3 + 1))


def test_arrays_too_large_for_any_stack(build):
    statements = """
        for g, i
            for k
                own[k] = x[g, i] + k
                shared[i, k] = x[g, i] - k
            end
            ... lbarrier
            y[g, i] = own[at[g]] + 2*shared[2 - i, at[g]]
        end
        """
    length, x = 1 << 20, numbers(5, 3)
    at = np.array([0, 1, length // 2, length - 2, length - 1], "i4")
    variables = [array("x,y", "n,3"), array("at", "n", "i4")]
    variables += [temporary("own", (length,), PRIVATE), temporary("shared", (3, length), LOCAL)]
    s = in_order(f"{{[g,i,k]: 0<=g<n and 0<=i<3 and 0<=k<{length}}}", statements, *variables, g="g.0", i="l.0")
    assert_array_equal(build(s)(x=x, at=at)["y"], x + 2 * x[:, ::-1] - at[:, None])


def test_vector_accumulators_live_through_barriers(build):
    shapes = {"a": "m,l", "b": "l,n", "c": "m,n"}
    s = schedule("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}", "c[i,j] = sum(k, a[i,k]*b[k,j])", shapes)
    s = s.split("i", 4, outer="g.1").split("i_inner", 2, outer="ilp", inner="l.1", names="row,i_item")
    s = s.split("j", 24, outer="g.0").split("j_inner", 8, outer="l.0", inner="vec", names="j_item,lane")
    s = s.split("k", 4).prefetch("a", "row,i_item,k_inner")
    assert s.program("c").launches[0].has_barrier
    a, b = numbers(9, 11), numbers(11, 53)
    assert_array_equal(build(s)(a=a, b=b)["c"], a @ b)


def test_atomics_lose_no_update(build):
    kinds = ("i4", "u4", "i8", "f4", "f8")
    statements = [f"total{kind}[i % 2] = total{kind}[i % 2] + 1 {{atomic}}" for kind in kinds]
    statements.append("most[0] = maximum(most[0], i) {atomic}")
    variables = [array(f"total{kind}", 2, kind, for_atomic=True) for kind in kinds]
    variables += [array("most", 1, "i4", for_atomic=True), ...]
    s = lw.Schedule(lp.make_kernel("{[i]: 0<=i<n}", statements, variables, lang_version=(2018, 2)))
    function = build(s.assume_independent("most").split("i", 16, outer="g.0", inner="l.0"))
    found = function(**{each.name: np.zeros(each.shape, each.dtype.numpy_dtype) for each in variables[:-1]}, n=600_001)
    assert [values.tolist() for values in found.values()] == [[300_001, 300_000]] * len(kinds) + [[600_000]]


def test_nested_host_loops_pass_their_counters_and_a_temporary(build):
    statements = """
        for t, u
            turned[i] = a[n - 1 - i] + 10*t
            ... gbarrier
            a[i] = turned[i] - u
            ... gbarrier
        end
        """
    variables = array("a", "n"), temporary("turned", "n", lp.AddressSpace.GLOBAL)
    s = in_order(["{[t,u]: -1<=t<steps and t<=u<2}", "{[i]: 0<=i<n}"], statements, *variables)
    expected = a = numbers(301)
    for t in range(-1, 2):
        for u in range(t, 2):
            expected = expected[::-1] + 10 * t - u
    assert_array_equal(build(s.split("i", 4, outer="g.0", inner="l.0"))(a=a.copy(), steps=2)["a"], expected)
