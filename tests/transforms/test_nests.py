import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw

pytestmark = pytest.mark.devices("native", "opencl")

CUBE = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}"
MATRICES = {"a": "m,l", "b": "l,n", "c": "m,n"}


def products(add):
    for m, n, k in [(1, 1, 1), (0, 2, 2), (3, 5, 0), (7, 13, 11)]:
        a, b, c = numbers(m, k), numbers(k, n), numbers(m, n)
        yield {"a": a, "b": b, "c": c}, {"c": add * c + a @ b}


def update():
    return schedule(CUBE, "c[i,j] = c[i,j] + a[i,k]*b[k,j]", MATRICES)


def test_an_output_in_another_layout_is_copied_back(device):
    agrees(update().layout("c", (1, 0), pad=1).vectorize("i", width=4), quickest(device), *products(1))


def test_tile_unroll_and_layout(device):
    s = schedule(CUBE, "c[i,j] = sum(k, a[i,k]*b[k,j])", MATRICES)
    s = s.tile(j=4, i=2, k=3).unroll("k_inner").unroll("j_inner", 2).layout("b", (1, 0), pad=1)
    code = s.code()
    assert code.index("j_outer = ") < code.index("i_outer = ") < code.index("k_outer = ") < code.index("k_inner = ")
    (copy,) = s.program().temporaries
    assert copy.strides == ("1", "l + 1")
    agrees(s, quickest(device), *products(0))


@pytest.mark.parametrize(
    "recipe",
    [
        lambda s: s.split("j", 4).reorder("i", "j_outer", "k", "j_inner").buffer("c", "j_inner"),
        lambda s: s.split("j", 4, outer="g.0", inner="vec").register_tile(i=2).buffer("c", "i_inner,j_inner"),
    ],
)
def test_a_buffer_starts_from_the_old_values(device, recipe):
    s = recipe(update())
    writes = [insn for insn in s.kernel.default_entrypoint.instructions if insn.assignee_name == "c"]
    assert len(writes) == 1 and "k" not in writes[0].within_inames
    agrees(s, quickest(device), *products(1))


def test_a_buffer_with_a_condition_and_neighbours(device):
    statements = """
        y[i] = 1 {id=start}
        if x[k] > i
            last[i-1] = x[k] {id=keep, if=i>0}
        end
        total[i] = 0 {id=zero}
        total[i] = total[i] + x[k] {id=add, dep=zero}
        y[i] = y[i] + total[i] {dep=add:start}
        """
    shapes = {"x": "l", "last": "m", "total": "m", "y": "m"}
    s = schedule("{[i,k]: 0<=i<m and 0<=k<l}", statements, shapes).buffer("last").buffer("total")
    assert "total_buffer_load" not in s.kernel.default_entrypoint.id_to_insn
    given = {"x": np.float32([3, 2, 0]), "last": np.float32([9, 9, 9, 9]), "total": numbers(4), "y": numbers(4)}
    agrees(s, quickest(device), (given, {"last": [2, 3, 9, 9], "total": [5] * 4, "y": [6] * 4}))


def test_buffers_that_would_lose_updates():
    with pytest.raises(lw.Error, match="a is not written"):
        update().buffer("a")
    with pytest.raises(lw.IllegalStep, match="loop j has none"):
        update().buffer("c", "j")
    overlapping = schedule("{[i,j]: 0<=i,j<4}", "y[i+j] = y[i+j] + 1", {"y": "7"})
    with pytest.raises(lw.IllegalStep, match="may use the same element of y"):
        overlapping.buffer("y", "i,j")
    with pytest.raises(lw.IllegalStep, match="two subscripts"):
        schedule("{[i]: 1<=i<8}", "y[i] = y[i] + y[i-1]", {"y": "8"}).buffer("y", "i")


def two_loops(read):
    statements = f"t[i] = 2*x[i] {{id=first}}\ny[j] = sum(k, t[{read}]*x[k]) {{dep=first}}"
    return schedule(["{[i]: 0<=i<n}", "{[j,k]: 0<=k<=j<n}"], statements, dict.fromkeys("txy", "n"))


def test_fusion_and_fission(device):
    fused = two_loops("j").fuse("i", "j")
    parted = fused.fission("i", "y").tag(i_second="unr_hint")
    assert (fused.code().count("for ("), parted.code().count("for (")) == (2, 3)
    for s in (fused, parted):
        agrees(s, quickest(device), *[({"x": x, "t": x}, {"y": 2 * x * x.cumsum()}) for x in map(numbers, (0, 1, 7))])


def test_two_reductions_in_one_pass(device):
    shapes = {"x": "n", "total": "", "most": ""}
    s = schedule("{[i,j]: 0<=i,j<n}", "total = sum(i, x[i])\nmost = max(j, x[j])", shapes).fuse("i", "j")
    assert s.code().count("for (") == 1
    agrees(s, quickest(device), ({"x": (x := numbers(13))}, {"total": x.sum(), "most": x.max()}))


@pytest.mark.parametrize(
    ("domains", "statements", "message"),
    [
        ("{[i,j]: 0<=i,j<n}", "t[i] = x[i]\ny[j] = t[n-1-j]", r"\bt\b"),
        ("{[i,j]: 0<=i<n and 1<=j<n}", "t[i] = x[i]\ny[j] = t[j]", "different bounds"),
        ("{[i,j]: 0<=i,j<n}", "t[0] = sum(i, x[i])\ny[j] = x[j]", "only one of"),
        ("{[i,j]: 0<=i,j<n}", "t[0] = sum(i, x[i])\ny[0] = sum(j, x[j] - t[0])", "waits for the finished"),
    ],
)
def test_fusion_that_would_change_the_result(domains, statements, message):
    with pytest.raises(lw.IllegalStep, match=message):
        schedule(domains, statements, dict.fromkeys("txy", "n")).fuse("i", "j")


@pytest.mark.parametrize(
    "statements",
    [
        "<> t = x[i]\ny[i] = t",
        "<> t = x[k]*x[i]\ny[i] = sum(k, t)",
        "x[i] = y[i-1] {id=first, dep=*}\ny[i] = x[i] + 1 {dep=first}",
    ],
)
def test_fission_that_would_change_the_result(statements):
    with pytest.raises(lw.IllegalStep):
        schedule("{[i,k]: 1<=i,k<n}", statements, {"x": "n", "y": "n"}).fission("i", "y")


def test_constant_memory_and_the_layout_of_a_block(device):
    s = schedule(CUBE, "c[i,j] = sum(k, a[i,k]*b[k,j])", MATRICES).fix(m=3, l=5).constant("a")
    s = (
        s.split("j", 4, outer="g.0", inner="l.0")
        .prefetch("b", "k,j_inner", name="block")
        .layout("block", (1, 0), pad=2)
    )
    assert "__constant const float *restrict a" in s.code()
    assert s.program().launches[0].local_bytes >= 4 * (3 * 7 + 5)
    a, b = numbers(3, 5), numbers(5, 11)
    agrees(s, quickest(device), ({"a": a, "b": b}, {"c": a @ b}))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda s: s.constant("c"), "never writes"),
        (lambda s: s.constant("a"), r"constant shape, not \(m, l\)"),
        (lambda s: s.layout("a", (0, 0)), r"each axis of a once, such as \(1, 0\)"),
        (lambda s: s.fuse("i", "j"), "side by side"),
        (lambda s: s.fission("i", "d"), "no statement 'd'"),
        (lambda s: s.fission("i", "c"), "empty"),
        (lambda s: s.tile(i=0), "at least 1"),
        (lambda s: s.unroll("i"), "constant length"),
    ],
)
def test_mistakes(recipe, message):
    with pytest.raises(lw.Error, match=message):
        recipe(update())
