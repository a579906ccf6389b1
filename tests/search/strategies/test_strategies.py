"""One contract for every strategy, then what each promises beyond it."""

import functools
import math
import random
import statistics

import numpy as np
import pytest
import threadpoolctl

import loopwright as lw
from loopwright.search.strategies import NAMES, Genetic, Point, gaussian_process, make_strategy


class Careless:
    """A user's strategy that repeats itself and knows nothing of starts."""

    def __init__(self, spaces, *, budget, seed):
        self.points = [
            Point(n, params) for n, space in enumerate(spaces) if space.size != 0 for params in space.sample(60)
        ]
        self.rng = random.Random(seed)

    def ask(self, n):
        return self.rng.choices(self.points, k=n)

    def tell(self, point, seconds):
        pass


every_strategy = pytest.mark.parametrize("name", [*NAMES, Careless])

SMALL = [
    lw.Space(a=[1, 2, 3, 4], b=[1, True, None], c=[(1, 2), (2, 2)]).where(lambda a, c: a >= c[0]),
    lw.Space.of([{"mode": "x"}, {"mode": "y", "depth": 2}, {"mode": "y", "depth": 3}]),
    lw.Space(),
]
TILES = lw.Space(x=range(1, 17), y=range(1, 17), z=[1, 2, 4, 8, 16, 32], mode=["p", "q", "r"], flag=[False, True])


def cost(x, y, z, mode, flag):
    """1 at best, with a region that fails."""
    if x * y > 150:
        return math.inf
    bowl = math.log(x / 6) ** 2 + math.log(y / 11) ** 2 + 0.2 * math.log(z / 4) ** 2
    return (1 + bowl) * {"p": 1.5, "q": 1, "r": 2}[mode] * (1 if flag else 1.3)


def run(search, score, most=10_000, batch=1):
    history = []
    while len(history) < most and (points := search.ask(batch)):
        assert len(points) <= batch
        history += points
        for point in reversed(points):
            search.tell(point, score(point))
    return history


def arbitrary(point):
    return random.Random(str(point)).choice([math.inf, 1.0, 1.0, 2.0, 0.5])


@every_strategy
@pytest.mark.parametrize("score", [arbitrary, lambda _: math.inf, lambda _: 0.0], ids=["mixed", "failing", "zero"])
@pytest.mark.parametrize("batch", [1, 4])
def test_every_point_comes_once_and_then_nothing(name, score, batch):
    search = make_strategy(name, SMALL, seed=1)
    history = run(search, score, batch=batch)
    assert len(history) == len(set(history)) == 25
    assert set(history) == {Point(n, params) for n, space in enumerate(SMALL) for params in space}
    assert search.ask(3) == []


@every_strategy
def test_starts_come_first_unless_they_are_outside_the_space(name):
    starts = [Point(1, {"mode": "y", "depth": 3}), Point(0, {"a": 4, "b": True, "c": (2, 2)})]
    outsider = Point(0, {"a": 1, "b": True, "c": (2, 2)})
    search = make_strategy(name, SMALL, starts=[starts[0], outsider, *starts])
    history = search.ask(1) + search.ask(100)
    assert history[:2] == starts
    assert len(history) == len(set(history)) == 25


@every_strategy
def test_a_point_told_in_advance_is_not_asked_for(name):
    search = make_strategy(name, SMALL)
    search.tell(Point(2, {}), 1.0)
    search.tell(Point(2, {"stranger": 1}), 1.0)
    assert [point.space for point in run(search, arbitrary)].count(2) == 0


@every_strategy
def test_the_seed_decides_the_points(name):
    first, again, other = (run(make_strategy(name, [TILES], seed=s), lambda p: cost(**p.params), 16) for s in (1, 1, 2))
    assert first == again
    assert (first == other) == (name == "exhaustive")


@every_strategy
def test_a_huge_space_is_searched(name):
    space = lw.Space(n=range(1, 10**9), a=range(1, 33), b=range(1, 33)).where(lambda a, b: a % b == 0)
    history = run(make_strategy(name, [space]), lambda p: p.params["n"] / p.params["a"], 20, batch=2)
    assert len(set(history)) == 20
    assert all(point.params in space for point in history)


@every_strategy
def test_an_empty_space_is_an_error_only_if_there_is_no_other(name):
    empty = lw.Space(a=[1]).where(lambda a: a > 1)
    assert run(make_strategy(name, [empty, lw.Space(a=[5])]), arbitrary) == [Point(1, {"a": 5})]
    with pytest.raises(lw.Error, match="the space is empty"):
        make_strategy(name, [empty])


def test_exhaustive_keeps_the_order_of_the_space():
    assert [point.params for point in make_strategy("exhaustive", SMALL[:1]).ask(99)] == list(SMALL[0])


def mean_score(name, budget, **options):
    found = (lw.minimize(cost, TILES, strategy=name, budget=budget, seed=seed, **options) for seed in range(5))
    return statistics.mean(1 / result.best.seconds for result in found)


@pytest.mark.parametrize(("name", "budget"), [("auto", 40), ("genetic", 120), ("local", 120)])
def test_guided_strategies_come_close_to_the_optimum(name, budget):
    assert mean_score(name, budget) > 0.95 > mean_score("random", budget)


def test_auto_builds_on_a_good_start():
    start = {"x": 4, "y": 8, "z": 4, "mode": "q", "flag": True}
    results = [lw.minimize(cost, TILES, budget=15, seed=seed, starts=[start]) for seed in range(5)]
    assert statistics.median(trial.seconds for result in results for trial in result.trials) < 2  # At random: over 5.
    assert statistics.mean(result.best.seconds for result in results) < 0.92 * cost(**start)


@pytest.mark.parametrize("name", ["auto", "genetic", "local"])
def test_a_far_slower_recipe_is_soon_left_alone(name):
    start = {"x": 4, "y": 8, "z": 4, "mode": "q", "flag": True}
    search = make_strategy(name, [TILES, TILES], starts=[Point(0, start), Point(1, start)], budget=40)
    history = run(search, lambda point: cost(**point.params) * (10, 1)[point.space], 40, batch=2)
    assert sum(point.space == 0 for point in history) <= 3


def test_a_recipe_with_a_poor_start_can_still_win():
    good, poor = (
        {"x": 6, "y": 11, "z": 4, "mode": "q", "flag": True},
        {"x": 3, "y": 11, "z": 4, "mode": "r", "flag": True},
    )
    search = make_strategy("auto", [TILES, TILES], starts=[Point(0, good), Point(1, poor)], budget=60)

    def score(point):
        return cost(**point.params) * (1.5, 1)[point.space]

    assert min(run(search, score, 60), key=score).space == 1


def test_the_model_works_on_one_thread(monkeypatch):
    threads = set()
    cholesky = gaussian_process.linalg.cholesky
    pools = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def watched(*args, **kwargs):
        threads.update(pool["num_threads"] for pool in pools.info())
        return cholesky(*args, **kwargs)

    monkeypatch.setattr(gaussian_process.linalg, "cholesky", watched)
    with pools.limit(limits=2):
        lw.minimize(cost, TILES, budget=12)
        assert {pool["num_threads"] for pool in pools.info()} == {2}
    assert threads == {1}


def test_local_says_whether_it_reached_a_local_optimum():
    result = lw.minimize(cost, TILES, strategy="local", budget=200)
    assert result.is_local_optimum
    assert min(cost(**near) for near in TILES.neighbours(result.best.params)) > 0.97 * result.best.seconds
    assert not lw.minimize(cost, TILES, strategy="local", budget=10).is_local_optimum


def test_genetic_stops_at_its_limits():
    brief = functools.partial(Genetic, population=5, generations=3)
    assert len(lw.minimize(cost, TILES, strategy=brief).trials) == 15
    assert Genetic([TILES], time_limit=1e-12).ask(1) == []


def test_minimize_keeps_to_its_budget_and_reports_every_call():
    calls = []
    result = lw.minimize(lambda **p: calls.append(p) or np.float32(cost(**p)), TILES, budget=12)
    assert [trial.params for trial in result.trials] == calls
    assert len(calls) == 12
    assert result.best.seconds == pytest.approx(min(cost(**params) for params in calls))
    assert len(lw.minimize(lambda n: n, lw.Space(n=range(150)), strategy="exhaustive").trials) == 150


def test_minimize_takes_objectives_that_reach_zero_or_less():
    space = lw.Space(x=range(-20, 21), y=range(-20, 21))
    assert lw.minimize(lambda x, y: (x - 3) ** 2 + (y + 7) ** 2 - 50, space, budget=70).best == ({"x": 3, "y": -7}, -50)


def test_ctrl_c_returns_the_best_so_far():
    def objective(n):
        if n == 3:
            raise KeyboardInterrupt
        return math.nan if n == 2 else 10 - n

    result = lw.minimize(objective, lw.Space(n=range(9)), strategy="exhaustive")
    assert (result.best, result.interrupted) == (({"n": 1}, 9), True)


class Wayward(Careless):
    def ask(self, n):
        return [Point(0, {"n": -1})]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "genetc"}, "auto, exhaustive, .*Did you mean 'genetic'"),
        ({"strategy": 3}, r"ask\(n\) and tell"),
        ({"strategy": Wayward}, "not in the space"),
        ({"strategy": functools.partial(Genetic, population=1)}, "population must be"),
        ({"budget": 0}, "budget must be"),
        ({"seed": "x"}, "seed must be"),
        ({"space": {"n": [1]}}, "expected a Space"),
        ({"space": lw.Space(n=range(10**12)), "strategy": "exhaustive"}, "too large to exhaust"),
        ({"starts": [{"n": 7}]}, "not a point"),
        ({"objective": lambda n: None}, "must return a number"),
        ({"objective": lambda n: math.inf}, "failed at every one of the 3 points"),
    ],
)
def test_bad_input_is_explained(changes, message):
    with pytest.raises(lw.Error, match=message):
        lw.minimize(**{"objective": lambda n: n, "space": lw.Space(n=[1, 2, 3]), **changes})
