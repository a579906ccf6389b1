"""Results made again from a store, to be looked at. Their trials cannot be called."""

import dataclasses
import functools
import math
from typing import Any

from loopwright import kernels
from loopwright.common.errors import Error
from loopwright.search.measurer import RUN
from loopwright.search.result import Result
from loopwright.search.store.archive import Archive, Tuned
from loopwright.search.trial import BASELINE, Trial, as_params, pack_program
from loopwright.transforms.schedule import Schedule

# The finals write a trial again, so its first measurement says when it was tried.
_TRIALS = """SELECT t.recipe, t.params, t.program, t.status, t.reason, t.seconds, t.spread,
    coalesce(json_array_length(m.samples), 0) AS runs
    FROM trials t LEFT JOIN measurements m ON (m.task, m.program, m.kind) = (t.task, t.program, ?)
    WHERE t.task = ? ORDER BY coalesce(m.made_at, t.made_at), t.made_at"""


class Restorer(Archive):
    def result(self, tuned: Tuned) -> Result:
        """All the searches of a task that has a winner, as one. The winner is the one that `lookup` gives."""
        assert tuned.winner is not None
        with self._guard():
            rankings = self._select("SELECT finalists, is_complete FROM rankings WHERE task = ?", tuned.key)
            ranking = max((row for row in rankings if tuned.winner in row["finalists"]), key=lambda r: r["is_complete"])
            trials, tied = {}, []
            for row in self._select(_TRIALS, RUN, tuned.key):
                digest, params, seconds = map(row.pop, ("program", "params", "seconds"))
                trial = Trial(params=as_params(params), seconds=seconds or math.inf, **row)
                trials[trial.label, digest] = trial
            for entry in ranking["finalists"]:
                timing = {name: entry[name] for name in ("recipe", "seconds", "spread", "runs")}
                trial = Trial(params=as_params(entry["params"]), status="ok", is_finalist=True, **timing)
                key = trial.label, entry["program"]
                if entry == tuned.winner:
                    best = trials[key] = self._with_code(trial, tuned)
                elif trials.get(key, trial).status == "ok":
                    trials[key] = trial
                    tied += [trial] * entry["is_tied"]
            work = self._get("SELECT flops, bytes, metric FROM tasks WHERE key = ?", tuned.key)
        untimed = Trial(recipe=BASELINE, params={}, status="timeout", reason="the store has no time for it")
        return Result(
            name=tuned.name,
            sizes=tuned.described,
            device=tuned.device,
            best=best,
            baseline=next((trial for trial in trials.values() if trial.recipe == BASELINE), untimed),
            trials=tuple(trial for trial in trials.values() if trial.recipe != BASELINE),
            ties=tuple(tied),
            dtype=tuned.settings.get("dtype", "float32"),
            notes=tuple(best.conditions.sentences()),
            interrupted=not ranking["is_complete"],
            **work,
        )

    def _with_code(self, winner: Trial, tuned: Tuned) -> Trial:
        variant = self.variant(tuned)
        schedule: Any = functools.partial(_replayed, tuned, variant.steps, variant.program.digest())
        return dataclasses.replace(
            winner,
            conditions=variant.conditions,
            _packed_program=pack_program(variant.program),
            _make_schedule=schedule,
        )


def _replayed(tuned: Tuned, steps: str | None, digest: str) -> Schedule | None:
    """A store holds no kernels. The library's can be made again, and must give the very code that was timed."""
    try:
        s = kernels.get(tuned.name, **tuned.settings).schedule(tuned.device)
        s = s if steps is None else Schedule.from_json(s, steps)
        return s if s.program().digest() == digest else None
    except Error:
        return None
