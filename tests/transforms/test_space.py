import itertools
import math
import random

import cloudpickle
import numpy as np
import pytest

import loopwright as lw

NAMES = "abcdefghijkl"
POWERS = [2**n for n in range(10)]


def test_points_come_in_the_order_of_nested_loops():
    space = lw.Space(a=[2, 1], b=["x", "y"], c=[1, 2]).where(lambda a, c: a >= c)
    expected = [{"a": a, "b": b, "c": c} for a in (2, 1) for b in "xy" for c in (1, 2) if a >= c]
    assert list(space) == expected
    assert len(space) == space.size == 6


def test_values_keep_their_types_apart():
    space = lw.Space(v=[1, True, 1.0, None, "1", (1, 2), (True, 2), np.int64(1), np.int32(7), [1, 2]])
    assert [repr(p["v"]) for p in space] == ["1", "True", "1.0", "None", "'1'", "(1, 2)", "(True, 2)", "7", "[1, 2]"]
    assert {"v": True} not in lw.Space(v=range(3))
    assert {"v": np.int16(2)} in lw.Space(v=range(3))
    assert [type(p["v"]) for p in lw.Space(v=2 ** np.arange(2))] == [int, int]


def test_membership_needs_exactly_the_axes():
    space = lw.Space(a=[1, 2], b=[1, 2]).where(lambda a, b: a <= b)
    assert {"b": 2, "a": 1} in space
    for outsider in ({"a": 2, "b": 1}, {"a": 1}, {"a": 1, "b": 1, "c": 1}, {"a": 3, "b": 3}, None):
        assert outsider not in space


def test_where_leaves_the_original_alone_and_pickles():
    wide = lw.Space(a=range(10))
    assert len(wide) == 10
    narrow = wide.where(lambda a, limit=3: a < limit)
    assert (len(wide), len(narrow)) == (10, 3)
    assert list(cloudpickle.loads(cloudpickle.dumps(narrow))) == list(narrow)


def test_no_axes_is_one_point():
    assert list(lw.Space()) == lw.Space().sample(5) == list(lw.Space.of([{}])) == [{}]


def test_listed_points_may_differ_in_their_parameters():
    points = [{"wg": 64, "pad": 1}, {"wg": 32}, {"wg": 64, "pad": 0}]
    space = lw.Space.of(points + points)
    assert list(space) == points
    assert {"wg": 64} not in space
    assert space.axes == {"wg": (64, 32), "pad": (1, 0)}
    assert list(space.where(lambda pad: pad == 0)) == points[1:]


@pytest.mark.parametrize("seed", range(20))
def test_random_constraints_agree_with_brute_force(seed):
    rng = random.Random(seed)
    axes = {name: rng.sample(range(1, 9), rng.randint(1, 5)) for name in "abcde"}
    tests = rng.sample(
        [
            lambda a, b, **_: a % b == 0,
            lambda c, e: c + e < 10,
            lambda e, a, /: e != a + 1,
            lambda *, d: d > 2,
            lambda b, c, d: b * c >= d,
        ],
        3,
    )
    space = lw.Space(**axes)
    for test in tests:
        space = space.where(test)

    def passes(test, point):
        code = test.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return test(*[point[n] for n in names]) if code.co_argcount else test(d=point["d"])

    every = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    expected = [point for point in every if all(passes(test, point) for test in tests)]
    assert list(space) == [point for point in every if point in space] == expected
    if expected:
        assert sorted(space.sample(10_000), key=str) == sorted(expected, key=str)
        near = [point for point in expected if sum(point[n] != expected[0][n] for n in axes) == 1]
        assert sorted(space.neighbours(expected[0]), key=str) == sorted(near, key=str)


def test_an_earlier_constraint_guards_a_later_one():
    space = (
        lw.Space(a=range(4), b=range(4), c=[1]).where(lambda a, b, c: a > b * c).where(lambda a, b: 2 % (a - b) == 0)
    )
    assert len(space) == 5


def chained():
    space = lw.Space(**dict.fromkeys(NAMES, range(1, 11)))
    for low, high in itertools.pairwise(NAMES):
        space = space.where(eval(f"lambda {low}, {high}: {high} % {low} == 0"))
    return space


@pytest.mark.parametrize(
    "make",
    [
        chained,
        lambda: lw.Space(**dict.fromkeys(NAMES, POWERS)).where(lambda **p: math.prod(p.values()) <= 1024),
        lambda: lw.Space(**dict.fromkeys(NAMES, POWERS)).where(lambda **p: math.prod(p.values()) == 4096),
        lambda: lw.Space(**dict.fromkeys(NAMES, range(10))).where(lambda **p: sum(p.values()) >= 100),
        lambda: lw.Space(a=range(1, 10**6), b=range(1, 10**6)).where(lambda a, b: a * b <= 4096),
        lambda: lw.Space(a=range(10**12)).where(lambda a: a % 1000 == 7),
    ],
)
@pytest.mark.slow
def test_huge_tight_spaces_are_sampled(make):
    space = make()
    points = space.sample(40, seed=1)
    assert len({str(point) for point in points}) == 40
    assert all(point in space for point in points)
    assert points == space.sample(40, seed=1) != space.sample(40, seed=2)


def test_the_work_to_start_is_bounded():
    calls = itertools.count()
    space = lw.Space(**dict.fromkeys(NAMES, range(10))).where(lambda **p: next(calls) < 0)
    with pytest.raises(lw.Error, match=r"seems empty.*Space.of"):
        space.sample(1)
    assert next(calls) < 300_000


def test_a_long_axis_has_few_neighbours():
    near = [point["n"] for point in lw.Space(n=range(10**12)).neighbours({"n": 100})]
    assert {99, 101, 100 + 2**30} <= set(near)
    assert len(near) < 60


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lw.Space(wg=[]), "empty: axis 'wg' has no values"),
        (lambda: lw.Space(wg=32), r"write wg=\[32\]"),
        (lambda: lw.Space(layout="nn"), r"write layout=\['nn'\]"),
        (lambda: lw.Space(n=range(10**30)), "more than"),
        (lambda: lw.Space.of([]), "empty"),
        (lambda: lw.Space.of({"wg": 1}), "list of dicts"),
        (lambda: lw.Space(wg=[1]).where(lambda wgs: True), "no parameter 'wgs'. The parameters are wg"),
        (lambda: lw.Space(wg=[1]).where("wg > 1"), "takes a function"),
        (lambda: lw.Space(wg=[1], n=range(10**12)).where(lambda wg: wg > 1).sample(1), r"satisfies lambda\(wg\) at"),
        (lambda: lw.Space(wg=[1]).where(lambda: False).sample(1), "empty"),
        (lambda: list(lw.Space(wg=[0]).where(lambda wg: 1 / wg)), "raised ZeroDivisionError at wg=0"),
        (lambda: lw.Space(wg=[1]).sample(-1), "whole number"),
        (lambda: lw.Space(wg=[1]).neighbours({"wg": 2}), "not a point"),
    ],
)
def test_bad_spaces_are_explained(make, message):
    with pytest.raises(lw.Error, match=message):
        make()
