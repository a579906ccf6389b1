"""The finals, with a judge whose findings are set in advance."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from loopwright.backends.program import Program
from loopwright.search.clock import Clock
from loopwright.search.evaluator import Outcome
from loopwright.search.finals import hold_finals, ties
from loopwright.search.ledger import Ledger
from loopwright.search.measurement import Measurement
from loopwright.search.store import Store
from loopwright.search.strategies import Point


def program(name):
    return Program(name=name, target="opencl", source=name, arguments=(), launches=())


def timed(milliseconds):
    return Measurement("ok", samples=tuple(1e-3 * milliseconds * noise for noise in (0.999, 1, 1.001)))


def finals(first, again, wrong=(), crashes=()):
    """The ledger after the finals, given each candidate's first and later time."""

    def race(programs, seconds):
        if not any(each.name in crashes for each in programs):
            return {each.digest(): timed(again[each.name]) for each in programs}

    judge = SimpleNamespace(
        race=race,
        verify=lambda each: Measurement("wrong" if each.name in wrong else "ok"),
        measure_again=lambda each: Measurement("crashed" if each.name in crashes else "ok"),
    )
    task = SimpleNamespace(program=program("baseline"), schedule=None, sizes={})
    with closing(Store(False)) as store:
        ledger = Ledger(task, [SimpleNamespace(name=name) for name in first], b"", store, "key", None)
        ledger.add_baseline(timed(100), False)
        for number, (name, time) in enumerate(first.items()):
            ledger.add(number, Outcome(Point(number, {}), program=program(name), measurement=timed(time)))
        hold_finals(ledger, judge, Clock(None, 30))
    return ledger


def test_a_lucky_leader_loses_and_close_rivals_tie():
    ledger = finals({"lucky": 1.0, "good": 1.1, "twin": 1.2, "slow": 9}, {"lucky": 1.3, "good": 1.1, "twin": 1.11})
    best, *others = (entry.trial for entry in ledger.passed())
    assert (best.recipe, best.seconds) == ("good", pytest.approx(1.1e-3))
    assert [trial.recipe for trial in ties(best, others)] == ["twin"]
    assert [trial.recipe for trial in others if not trial.is_finalist] == ["slow", "untransformed"]


def test_one_left_out_is_invited_when_the_leader_slips():
    ledger = finals({"lucky": 1, "steady": 2}, {"lucky": 3, "steady": 2.1})
    assert [(e.trial.recipe, e.trial.is_finalist) for e in ledger.passed()[:2]] == [("steady", True), ("lucky", True)]


def test_finalists_that_fail_are_demoted():
    ledger = finals({"a": 1, "b": 1.1, "c": 1.2}, {"c": 1.2}, wrong=["a"], crashes=["b"])
    assert [(t.status, t.is_finalist) for t in ledger.candidates] == [
        ("wrong", False),
        ("crashed", False),
        ("ok", True),
    ]
