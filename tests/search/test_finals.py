"""The finals, with a measurer whose findings are set in advance."""

from contextlib import closing
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.backends.program import Program
from loopwright.search.clock import Clock
from loopwright.search.evaluator import Outcome
from loopwright.search.finals import hold_finals, is_local_optimum, ties
from loopwright.search.measurement import Measurement
from loopwright.search.store.database import Store
from loopwright.search.strategies import Point
from loopwright.search.trial_log import TrialLog


def program(name):
    return Program(name=name, target="opencl", source=name, arguments=(), launches=())


def timed(milliseconds):
    return Measurement("ok", samples=tuple(1e-3 * milliseconds * noise for noise in (0.999, 1, 1.001)))


def finals(first, again, wrong=(), crashes=(), has_one_device=True):
    """The trial log after the finals, given each candidate's first and later time."""

    def race(programs, seconds):
        if not any(each.name in crashes for each in programs):
            return {each.digest(): timed(again[each.name]) for each in programs}

    measurer = SimpleNamespace(
        has_one_device=has_one_device,
        race=race,
        verify=lambda each: Measurement("wrong" if each.name in wrong else "ok"),
        measure_again=lambda each: Measurement("crashed" if each.name in crashes else "ok"),
    )
    schedule = lw.kernels.get("dot").schedule()
    task = SimpleNamespace(
        program=program("baseline"), schedule=schedule, sizes={}, given={}, reaches={}, tolerance=None
    )
    with closing(Store(False)) as store:
        log = TrialLog(task, [SimpleNamespace(name=name) for name in first], b"", store, "key", None)
        log.add_baseline(timed(100_000), False)
        for number, (name, time) in enumerate(first.items()):
            log.add(number, Outcome(Point(number, {}), program=program(name), measurement=timed(time)))
        hold_finals(log, measurer, Clock(None, 30))
    return log


def test_a_lucky_leader_loses_and_close_rivals_tie():
    log = finals({"lucky": 1.0, "good": 1.1, "twin": 1.2, "slow": 9}, {"lucky": 1.3, "good": 1.1, "twin": 1.11})
    best, *others = (entry.trial for entry in log.passed())
    assert (best.recipe, best.seconds) == ("good", pytest.approx(1.1e-3))
    assert [trial.recipe for trial in ties(best, others)] == ["twin"]
    assert [trial.recipe for trial in others if not trial.is_finalist] == ["slow", "untransformed"]


def test_one_left_out_joins_them_when_the_leader_slips():
    log = finals({"lucky": 1, "steady": 2}, {"lucky": 3, "steady": 2.1})
    assert [(e.trial.recipe, e.trial.is_finalist) for e in log.passed()[:2]] == [("steady", True), ("lucky", True)]


def test_finalists_that_fail_are_demoted():
    log = finals({"a": 1, "b": 1.1, "c": 1.2}, {"c": 1.2}, wrong=["a"], crashes=["b"])
    assert [(t.status, t.is_finalist) for t in log.candidates] == [
        ("wrong", False),
        ("crashed", False),
        ("ok", True),
    ]


def test_slow_finalists_are_timed_again_only_if_they_came_from_several_devices():
    first, again = {"a": 5000, "b": 5100}, {"a": 5200, "b": 5100}
    assert finals(first, again).passed()[0].trial.recipe == "a"
    assert finals(first, again, has_one_device=False).passed()[0].trial.recipe == "b"


@pytest.mark.parametrize(("rival", "is_optimum"), [(1.02, True), (1.04, False)])
def test_a_local_optimum_needs_every_neighbour_of_a_point_within_3_percent(rival, is_optimum):
    times = {(0, 0): 1.0, (0, 1): rival, (1, 1): float("inf")}  # The winner's neighbour (1, 0) was not tried.
    trials = {Point(0, {"x": x, "y": y}): SimpleNamespace(seconds=time) for (x, y), time in times.items()}
    assert is_local_optimum(SimpleNamespace(seconds=1.0), trials, [lw.Space(x=[0, 1], y=[0, 1])]) is is_optimum
