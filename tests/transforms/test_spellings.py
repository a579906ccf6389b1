"""loopy's ways to write a step's arguments."""

import loopy as lp
import numpy as np
import pytest
from loopy.kernel.data import GroupInameTag, UnrollTag
from stepping import schedule

import loopwright as lw


@pytest.fixture(scope="module")
def s():
    return schedule("{[i,j,k]: 0<=i<n and 0<=j,k<4}", "y[i,j] = sum(k, a[i,k]*x[j])", {"a,y": "n,4", "x": "4"})


@pytest.mark.parametrize(
    "tags",
    [
        {"i": "g.0", "j": "unr"},
        "i:g.0, j : unr,",
        [("i", "g.0"), ["j", "unr"]],
        {"i*": GroupInameTag(0), "j": [UnrollTag()]},
    ],
)
def test_tags_are_recorded_in_one_form(s, tags):
    assert s.tag(tags).to_json() == s.tag(iname_to_tag=tags).to_json() == s.tag(i="g.0", j="unr").to_json()


def test_the_keywords_of_the_twins(s):
    pairs = [
        (s.split("i", 2, outer_tag="g.0", inner_tag="l.0"), s.split("i", 2, outer="g.0", inner="l.0")),
        (s.split(split_iname="i", inner_length=2, inner_iname="row"), s.split("i", 2, names=("i_outer", "row"))),
        (s.reorder(loop_priority="j,i"), s.reorder("j,i")),
        (
            s.prefetch("x", sweep_inames=["j"], temporary_name="t", default_tag="l.auto"),
            s.prefetch("x", ["j"], name="t"),
        ),
        (s.precompute(subst_use="x[j]", sweep_inames="j"), s.precompute("x[j]", "j")),
        (s.buffer(var_name="y", buffer_inames="j"), s.buffer("y", "j")),
        (s.assume(assumptions="n > 3"), s.assume("n > 3")),
        (s.tag("q:unr, j:unr", ignore_nonexistent=True), s.tag(j="unr")),
    ]
    assert [theirs.steps for theirs, _ in pairs] == [ours.steps for _, ours in pairs]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.tag("i"), 'such as i="g.0"'),
        (lambda s: s.tag("i", "g.0"), 'such as i="g.0"'),
        (lambda s: s.tag({"q": "g.0"}), "no loop 'q'"),
        (lambda s: s.tag({"i": "g.0"}, i="g.1"), "i is given twice"),
        (lambda s: s.split("i", 2, outer="g.0", outer_tag="g.1"), "outer is given twice"),
        (lambda s: s.prefetch("x", "j", default_tag="unr"), "default_tag"),
    ],
)
def test_mistakes_are_named(s, step, message):
    with pytest.raises(lw.Error, match=message):
        step(s)


def test_apply_tells_lists_from_tuples(s):
    def emptying(knl, one, other):
        assert (type(one), type(other), type(one[0])) == (list, tuple, list)
        one.pop().clear()
        return lp.tag_inames(knl, "j:unr")

    assert s.apply(emptying, [[1]], other=(2,)).steps[0].args[1] == [[1]]
    renamed = s.apply(lp.duplicate_inames, ["j"], "id:insn", new_inames=["column"])
    exec(renamed.to_python(), module := {})
    assert lw.Schedule.from_json(s, renamed.to_json()).steps == module["tuned"].schedule(s).steps == renamed.steps


def test_an_error_with_no_text_is_told_by_its_place():
    s = schedule("{[i,j]: 0<=i,j<3}", "<> t[i] = -x[i]\ny[j] = t[j]", {"x,y": "3"})
    with pytest.raises(lw.Error, match=r"buffer_array: \w+Error in \w+, at `.+`"):
        s.apply(lp.buffer_array, "t", "j")


@pytest.mark.parametrize("name", ["within", "kernel"])
def test_fix_takes_any_name(name):
    s = schedule(f"{{[i]: 0<=i<{name}}}", "y[i] = x[i]", {"x,y": name}, np.int32).fix(**{name: 3})
    assert (s.extent("i"), list(s.kernel.default_entrypoint.arg_dict)) == (3, ["x", "y"])
