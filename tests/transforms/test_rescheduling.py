"""The steps that reorder iterations: the manual's examples at many sizes, and what is refused."""

import re
from pathlib import Path

import loopy as lp
import numpy as np
import pytest
from random_sequences import unoptimised
from stepping import schedule

import loopwright as lw
from loopwright.ir.polyhedra.scheduler import SchedulerGaveUp

PAGE = (Path(__file__).parents[2] / "docs" / "rescheduling.md").read_text(encoding="utf-8")
SETUP, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.partition("## Derived recipes")[0], re.DOTALL)


@pytest.fixture(scope="module")
def names():
    exec(SETUP, found := {})
    for example in EXAMPLES:
        exec(example.rpartition("\ns = ")[0], found)
    return found


def same_as_plain(s, *cases):
    ours, plain = unoptimised(s), unoptimised(lw.Schedule(s._origin))
    for sizes in cases:
        rng, arrays = np.random.default_rng(0), [a for a in s.program("c").arguments if hasattr(a, "shape")]
        given = {a.name: rng.normal(0, 9, size=[eval(n, dict(sizes)) for n in a.shape]).astype(a.dtype) for a in arrays}
        sizes = {name: value for name, value in sizes.items() if name in s._knl.arg_dict}
        expected, found = (f(**{name: x.copy() for name, x in given.items()}, **sizes) for f in (plain, ours))
        assert {name: x.tobytes() for name, x in found.items()} == {name: x.tobytes() for name, x in expected.items()}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: re.findall(r"^s = \w+\.(\w+)", example, re.M)[0])
def test_the_examples_give_the_same_bits_at_every_size(example, names, native):
    exec(example, found := dict(names))
    s = found["s"]
    same_as_plain(s, *({"n": n, "steps": steps} for n, steps in [(0, 0), (1, 3), (3, 1), (5, 70), (131, 5)]))
    assert lw.Schedule.from_json(s._origin, s.to_json())._flat == s._flat
    assert f".{s.steps[0].name}(" in s.to_python()


def test_diamonds_larger_than_one_tile(names, native):
    s = names["heat"].tile_nest("t,i", (5, 8), shape="diamond").tag(i_tile="g.0")
    same_as_plain(s, {"n": 61, "steps": 23})


@pytest.mark.parametrize(
    ("kernel", "step", "message"),
    [
        ("heat", lambda s: s.reverse("t"), r"at i=\d+, t=0, and .* at \w=\d+, t=1\. The second would no longer wait"),
        ("heat", lambda s: s.interchange("t", "i"), r"writes \w\[\d\] at .*, and statement .* reads it at"),
        ("heat", lambda s: s.distribute("t"), r"stay together\. Statement .* at j=\d, t=0, and .* at i=\d, t=1"),
        ("solve", lambda s: s.shift("i", 1, "insn"), r"writes x\[\d\] at i=\d, and statement"),
        ("sweep", lambda s: s.skew("j", "i", -1).interchange("i", "j"), r"a\[1, 2\] at i=1, j=1, .* at i=2, j=0"),
        ("sweep", lambda s: s.tile_nest("i,j", 4, shape="diamond"), r"start together: .* at i=1, j=1, .* at i=1, j=2"),
        ("paths", lambda s: s.tile_nest("k,i", 4), r"cut loop i: .* at i=1, j=0, k=0, .* at i=0, j=0, k=1"),
        ("heat", lambda s: s.vectorize("i").reschedule(), "i_inner is tagged already"),
        ("both", lambda s: s.distribute("i"), "`expand`"),
    ],
)
def test_an_illegal_step_says_why(names, kernel, step, message):
    with pytest.raises(lw.IllegalStep, match=message):
        step(names[kernel])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.shift("i", "t*t"), "linear expression"),
        (lambda s: s.shift("i", 1.5), "linear expression"),
        (lambda s: s.shift("t", "i"), "i is no size, nor a loop outside t"),
        (lambda s: s.shift("i", 1, "c"), "no statement 'c'"),
        (lambda s: s.split_at("i"), "at least one bound"),
        (lambda s: s.interchange("i", "j"), "does not lie inside"),
        (lambda s: s.tile_nest("t,i", (4,)), "one length for each"),
        (lambda s: s.tile_nest("t,i", 4, shape="hexagon"), "The shapes are"),
        (lambda s: s.tile_nest("i,j", 4), "no statement lies in all"),
        (lambda s: s.expand("a", "t"), "no temporary variable 'a'"),
    ],
)
def test_bad_arguments(names, step, message):
    with pytest.raises(lw.Error, match=message):
        step(names["heat"])


def test_isl_is_held_to_its_limit(names):
    with pytest.raises(SchedulerGaveUp, match="within 100 operations"):
        names["heat"].reschedule(operations=100)
    assert names["heat"].reschedule().steps  # The limit does not stay behind.


def test_a_scalar_cannot_be_shifted_away_from_its_readers(names):
    with pytest.raises(lw.IllegalStep, match="overwrite the value"):
        names["both"].shift("i", 2, "y")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("<> t = 0.0\nfor i\nt = 2*t + x[i]\ny[i] = t\nend", "has not set"),
        ("for i\n<> t = x[i]\ny[i] = t\nend\nfor j\nx[j] = t\nend", "from inside i"),
    ],
)
def test_values_that_pass_between_iterations_are_not_expanded(body, message):
    s = schedule("{[i,j]: 0<=i,j<n}", body, {"x": "n", "y": "n"}, seq_dependencies=True)
    with pytest.raises(lw.IllegalStep, match=message):
        s.expand("t", "i")


def test_a_reversed_counter_keeps_the_sign_of_zero(native):
    s = schedule("{[i]: -2<=i<=2}", "y[i+2] = x[i+2]*i", {"x": "5", "y": "5"})
    same_as_plain(s.reverse("i"), {})


def test_sums_move_with_their_statements(native):
    knl = schedule(["{[i]: 0<=i<n}", "{[k]: 0<=k<i}"], "x[i] = x[i] - sum(k, a[i,k]*x[k])", {"x": "n", "a": "n,n"})
    s = lw.Schedule(lp.set_options(knl.kernel, allow_fp_reordering=False))
    same_as_plain(s.shift("i", "n").split_at("i", "n + 3").tile_nest("i_2", 4), {"n": 2}, {"n": 11})


def test_a_sum_may_read_its_own_array_only_where_the_loop_never_writes(native):
    def solve(stop):
        domains = ["{[i]: 0<=i<n}", f"{{[k]: 0<=k<{stop}}}"]
        return schedule(domains, "x[i] = x[i] - a[i,k]*x[k]", {"x": "n", "a": "n,n"}, np.int32)

    same_as_plain(solve("i").as_reduction("k").vectorize("k", width=4), {"n": 1}, {"n": 11})
    with pytest.raises(lw.IllegalStep, match="has no update"):
        solve("i + 1").as_reduction("k")


def test_a_statement_may_lie_in_two_loops_that_depend_on_a_third(native):
    domains = ["{[t]: 0<=t<n}", "{[i]: 0<=i<t}", "{[j]: t<=j<n}"]
    s = schedule(domains, "y[i,j] = y[i,j] + 1 {inames=t:i:j}", {"y": "n,n"})
    assert unoptimised(s)(y=np.zeros((3, 3), "f4"))["y"].tolist() == [[0, 1, 2], [0, 0, 1], [0, 0, 0]]
