"""split, tag, reorder, register_tile, prefetch, pack, assume, fix, decouple and apply."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw
from loopwright.ir.polyhedra import domain_inames, domain_parameters

pytestmark = pytest.mark.devices("native", "opencl")


def product():
    shapes = {"a": "m,l", "b": "l,n", "c": "m,n"}
    return schedule("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<l}", "c[i,j] = sum(k, a[i,k]*b[k,j])", shapes)


def products(*sizes):
    pairs = ((numbers(m, k), numbers(k, n)) for m, n, k in sizes)
    return [({"a": a, "b": b, "c": np.full((len(a), b.shape[1]), np.nan, "f4")}, {"c": a @ b}) for a, b in pairs]


AWKWARD = [(0, 3, 2), (3, 0, 2), (3, 2, 0), (1, 1, 1), (2, 3, 5), (7, 11, 5)]


def tiled(s):
    return s.split("i", 4, outer="g.1", inner="l.1").split("j", 4, outer="g.0", inner="l.0").split("k", 4)


RECIPES = {
    "split": lambda s: s.split("i", 3, slabs=(1, 1)).split("k", 2, inner="unr", slabs=(0, 1)),
    "tag": lambda s: s.split("k", 4, inner="ilp").split("j", 2, inner="ilp.seq").tag(i="g.1"),
    "reorder": lambda s: s.split("i", 3).split("k", 2).reorder("j", "i_outer", "k_inner", "k_outer", "i_inner"),
    "register tile": lambda s: s.register_tile(i=2, j=3),
    "reduction across items": lambda s: s.split("k", 4, inner="l.0").tag(i="g.0"),
    "shared prefetch": lambda s: (
        tiled(s).prefetch("a", "i_inner,k_inner", transpose=True, pad=1).prefetch("b", "k_inner,j_inner", loader=2)
    ),
    "vector prefetch": lambda s: tiled(s).prefetch("b", "k_inner,j_inner", width=2),
    "private prefetch": lambda s: s.split("k", 4).prefetch("a", "k_inner"),
    "pack, trimmed": lambda s: (
        s.vectorize("j", width=4)
        .split("j_outer", 16, names="block,strip")
        .reorder("block", "i", "strip")
        .split("k", 4)
        .pack("b", "strip,k_inner,j_inner", trim=True)
    ),
    "pack": lambda s: s.vectorize("j", width=4).split("k", 4).register_tile(i=2).pack("b", "k_inner,j_inner"),
    "decouple": lambda s: tiled(s).decouple(),
    "apply": lambda s: tiled(s).apply(lp.add_prefetch, "a", "i_inner,k_inner", default_tag="l.auto"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_product_is_right_at_any_size(device, name):
    agrees(RECIPES[name](product()), quickest(device), *products(*AWKWARD))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.split("ii", 5), r'step 1, split\("ii", 5\): no loop \'ii\'. The loops are i, j, k'),
        (lambda s: s.split("i", 2.5), "must be an integer"),
        (lambda s: s.split("i", 2, names="j,x"), "'j' is taken"),
        (lambda s: s.split("i", 2, slabs=1), "slabs is a pair"),
        (lambda s: s.tag(i="g.0").split("i", 2), "tagged already"),
        (lambda s: s.tag(i="g0"), "no tag 'g0'. The tags are"),
        (lambda s: s.reorder("i", "i"), "named twice"),
        (lambda s: s.prefetch("d", "k"), "no array 'd'"),
        (lambda s: s.prefetch("c", "j"), "c is not read"),
        (lambda s: s.assume("n*n > 2"), "not a linear condition"),
        (lambda s: s.assume("q > 2"), "no size 'q'"),
        (lambda s: s.fix(q=2), "no size 'q'"),
        (lambda s: s.decouple("i", parents="i"), "its own parent"),
        (lambda s: s.apply(lambda knl: None), "returned NoneType"),
        (lambda s: s.apply(lp.split_iname, "q", 2), "loopy refused split_iname"),
    ],
)
def test_a_mistake_is_named(step, message):
    with pytest.raises(lw.Error, match=message):
        step(product())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.split("i", 0), "at least 1"),
        (lambda s: s.apply(lp.split_iname, "i", 0), "would never run"),
        (lambda s: s.tag(i="l.0"), "constant length"),
        (lambda s: s.tag(i="g.0", j="g.0"), "on g.0 already"),
        (lambda s: s.tag(k="g.0"), "loop of a reduction"),
        (lambda s: s.split("i", 5000, inner="unr"), "the limit is 4096"),
        (lambda s: s.prefetch("a", "k"), "constant size"),
        (lambda s: s.assume("n > 5").fix(n=2), "assumes otherwise"),
        (lambda s: s.assume("n > 5 and n < 3"), "cannot hold"),
    ],
)
def test_an_impossible_candidate_is_refused(step, message):
    with pytest.raises(lw.IllegalStep, match=message):
        step(product())


def test_a_prefetch_serves_a_stencil_and_an_index_array(device):
    x, to = numbers(13), np.arange(11, dtype=np.int32)[::-1].copy()
    s = schedule("{[i]: 0<=i<n}", "y[to[i]] = x[i] + x[i+2]", {"x": "n+2", "y": "n", "to": ("n", np.int32)})
    s = s.assume_independent("y").split("i", 4, outer="g.0", inner="l.0")
    s = s.prefetch("x", "i_inner", name="block").prefetch("to", "i_inner", name="places")
    assert s._knl.temporary_variables["block"].shape == (6,)
    assert "y[(lw_index) places[" in s.code()
    agrees(s, quickest(device), ({"x": x, "to": to}, {"y": (x[:-2] + x[2:])[::-1]}))


def test_assumptions_are_checked_at_the_call(device):
    s = schedule("{[i]: 0<=i<n}", "y[i] = 2*x[i]", {"x": "n", "y": "n"}).split("i", 4, inner="unr")
    s = s.assume("n mod 4 = 0")
    assert "if (" not in s.code()
    agrees(s, quickest(device), ({"x": numbers(8)}, {"y": 2 * numbers(8)}))
    with pytest.raises(lw.Error, match=r"assumes .* fails at n=6"):
        s.compile(quickest(device))(x=numbers(6))


def test_a_fixed_size_can_be_unrolled_and_is_checked_at_the_call(device):
    s = product().fix(l=5).tag(k="unr")
    agrees(s, quickest(device), *products((2, 3, 5)))
    with pytest.raises(lw.Error, match=r"'a' has shape \(2, 4\)"):
        agrees(s, quickest(device), *products((2, 3, 4)))


def domains(knl):
    return {tuple(domain_inames(d)): set(domain_parameters(d)) for d in knl.domains}


def test_decoupling_a_triangle_needs_its_parent(device):
    s = schedule("{[i,j]: 0<=j<=i<4}", "y[i] = sum(j, x[j])", {"x": "4", "y": "4"})
    with pytest.raises(lw.IllegalStep, match=r'would also run i=0, j=1. Use parents="i"'):
        s.decouple("j")
    agrees(s.decouple("j", parents="i"), quickest(device), ({"x": np.ones(4, "f4")}, {"y": [1, 2, 3, 4]}))


def test_decoupling_keeps_the_tail_of_a_split(device):
    s = schedule("{[i]: 0<=i<10}", "y[i] = 1", {"y": "12"}).split("i", 4)
    with pytest.raises(lw.IllegalStep, match='parents="i_outer"'):
        s.decouple("i_inner")
    agrees(s.decouple("i_inner", "i_outer"), quickest(device), ({"y": np.zeros(12, "f4")}, {"y": [1] * 10 + [0] * 2}))


def test_decouple_domain_keeps_the_sizes_and_returns_the_type_it_was_given():
    unit = product().kernel
    expected = {("i", "k"): {"m", "l"}, ("j",): {"n"}}
    whole, single = lw.decouple_domain(unit, "j", ()), lw.decouple_domain(unit.default_entrypoint, ["j"], frozenset())
    assert (type(whole), type(single)) == (lp.TranslationUnit, lp.LoopKernel)
    assert domains(whole.default_entrypoint) == domains(single) == expected
    assert domains(product().split("i", 4).decouple()._knl).keys() == {("i_outer", "i_inner"), ("j",), ("k",)}


def test_a_trimmed_panel_is_filled_only_as_far_as_the_loop_goes():
    s = schedule("{[i,j]: 0<=i<m and 0<=j<n}", "out[i,j] = b[j]", {"b": "n", "out": "m,n"})
    s = s.vectorize("j", width=4).split("j_outer", 16, names="block,strip").reorder("block", "i", "strip")
    assert "b_panel_strip < 16;" in s.pack("b", "strip,j_inner").code("c")
    assert "b_panel_strip < 16;" not in s.pack("b", "strip,j_inner", trim=True).code("c")
