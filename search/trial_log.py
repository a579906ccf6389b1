"""The trials of one run: made from outcomes, written to the store, and revised by the finals."""

import dataclasses
import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loopwright.backends.call import Compiled
from loopwright.common.conditions import NO_CONDITIONS
from loopwright.search.conditions import conditions_of
from loopwright.search.evaluator import Outcome
from loopwright.search.measurement import Measurement
from loopwright.search.store.database import Store
from loopwright.search.strategies import Point
from loopwright.search.task import Task
from loopwright.search.trial import BASELINE, Trial, measured, pack_program
from loopwright.transforms.recipe import Recipe
from loopwright.transforms.schedule import Schedule

BASELINE_NUMBER = -1


@dataclass
class Entry:
    trial: Trial
    digest: str | None
    steps: str | None
    point: Point | None = None


class TrialLog:
    def __init__(
        self, task: Task, recipes: Sequence[Recipe], shipped: bytes, store: Store, key: str, device_spec: Any
    ) -> None:
        self._task, self._recipes, self._shipped, self._store, self._key = task, recipes, shipped, store, key
        self._compile = functools.partial(Compiled, device=device_spec, sizes=task.sizes, _reaches=task.reaches)
        self.entries: dict[int, Entry] = {}
        """By the order in which they were proposed, the baseline first."""

    @property
    def candidates(self) -> list[Trial]:
        return [entry.trial for number, entry in sorted(self.entries.items()) if number != BASELINE_NUMBER]

    def passed(self) -> list[Entry]:
        """Fastest first, and the earliest among equals."""
        entries = [entry for _, entry in sorted(self.entries.items()) if entry.trial.status == "ok"]
        return sorted(entries, key=lambda entry: entry.trial.seconds)

    def by_point(self) -> dict[Point, Trial]:
        return {entry.point: entry.trial for entry in self.entries.values() if entry.point}

    def add_baseline(self, found: Measurement, is_reused: bool) -> Trial:
        program, schedule = self._task.program, self._task.schedule
        trial = Trial(
            recipe=BASELINE,
            params={},
            is_reused=is_reused,
            conditions=conditions_of(self._task, program),
            _packed_program=pack_program(program),
            _make_schedule=functools.partial(_same, schedule),
            _compile=self._compile,
            **measured(found),
        )
        return self._put(BASELINE_NUMBER, Entry(trial, program.digest(), None))

    def add(self, number: int, outcome: Outcome, shipped: bytes | None = None) -> Trial:
        """`shipped` is for a recipe that was made after the run began."""
        assert outcome.measurement is not None
        point, program = outcome.point, outcome.program
        make_schedule = functools.partial(_replay, shipped or self._shipped, point.space, dict(point.params))
        trial = Trial(
            recipe=self._recipes[point.space].name,
            params=dict(point.params),
            is_reused=outcome.is_reused,
            conditions=conditions_of(self._task, program, outcome.promised) if program else NO_CONDITIONS,
            _packed_program=pack_program(program) if program else None,
            _make_schedule=make_schedule if outcome.has_schedule else None,
            _compile=self._compile,
            **measured(outcome.measurement),
        )
        return self._put(number, Entry(trial, program.digest() if program else None, outcome.steps, point))

    def revise(self, digest: str | None, found: Measurement) -> None:
        """Give every candidate with this code its result from the finals."""
        for number, entry in self.entries.items():
            if entry.digest == digest:
                entry.trial = dataclasses.replace(entry.trial, is_finalist=found.status == "ok", **measured(found))
                self._put(number, entry)

    def _put(self, number: int, entry: Entry) -> Trial:
        self.entries[number] = entry
        self._store.add_trial(self._key, entry.trial, entry.digest, entry.steps)
        return entry.trial


def _same(schedule: Schedule) -> Schedule:
    return schedule


def _replay(shipped: bytes, recipe: int, params: dict[str, Any]) -> Schedule:
    """From the recipes as the workers had them, whatever has happened to the user's globals since."""
    base, recipes = pickle.loads(shipped)
    return recipes[recipe].schedule(base, **params)
