"""A winner is served only to a caller who accepts what it rests on. Most stores here are written by hand."""

import dataclasses
import json
import sqlite3
from contextlib import closing

import loopy as lp
import numpy as np
import pytest
from large_kernels import rounds, rounds_case

import loopwright as lw
from loopwright.cli import main
from loopwright.common.conditions import Conditions
from loopwright.search.checks.own_tolerance import as_tolerance
from loopwright.search.conditions import conditions_of
from loopwright.search.regions import baselines
from loopwright.search.store.archive import Archive
from loopwright.search.store.database import Store
from loopwright.search.task import make_task
from loopwright.search.trial import Trial, as_finalist
from loopwright.search.workers import build_pool, build_service
from loopwright.search.workers.build_service import kernel_key, promised_by, schedule_key

SOURCE = """
import loopy as lp, numpy as np
arguments = [lp.GlobalArg("x,y", np.float32, shape="n"), lp.GlobalArg("to", np.int32, shape="n"), ...]
scatter = lp.make_kernel("{[i]: 0<=i<n}", "y[to[i]] = y[to[i]] + x[i]", arguments, lang_version=(2018, 2))
inputs = {"to": np.arange(64, dtype=np.int32)}
"""
exec(SOURCE, defined := {})
SCATTER, INPUTS = defined["scatter"], defined["inputs"]
PROMISED = lw.Schedule(SCATTER).assume_independent("y")


def kernel(code, dtype=np.float32, **types):
    knl = lp.make_kernel("{[i]: 0<=i<n}", code, lang_version=(2018, 2))
    return lp.add_dtypes(knl, {"x": dtype, **types})


def spread(s):
    return s.split("i", 8, outer="g.0")


@lw.recipe
def promising(s):
    return spread(s.assume_independent("y"))


def put(
    store, device, knl, recipe, inputs, *, seconds=1.0, tolerance=None, name="recipe", is_old=False, has_steps=True
):
    """What a search stores of its winner. An old one has no conditions."""
    task = dataclasses.replace(make_task(knl, None, inputs, None, device), tolerance=as_tolerance(tolerance))
    s, key = recipe(task.schedule), str(tolerance)
    program = s.program()
    conditions = conditions_of(task, program, promised_by(s))
    trial = Trial(recipe=name, params={}, status="ok", seconds=seconds, conditions=conditions)
    entry = {k: v for k, v in as_finalist(trial, program.digest()).items() if not (is_old and k == "conditions")}
    with closing(Store(store)) as records:
        names = {"name": task.name, "kernel": kernel_key(task.schedule.kernel), "baseline": task.program.digest()}
        records.add_task(key, sizes=task.sizes, settings={}, device=dataclasses.asdict(device), **names)
        records.add_program(program)
        records.add_trial(key, trial, program.digest(), s.to_json() if has_steps else None)
        records.add_ranking(key, [entry], is_complete=True)


@pytest.fixture
def where(native, tmp_path):
    return {"device": native, "store": tmp_path / "store"}


@pytest.mark.parametrize(("knl", "recipe"), [(PROMISED, spread), (SCATTER, promising)], ids=["schedule", "recipe"])
@pytest.mark.parametrize("age", ["new", "old", "old with no steps"])
def test_a_promise_binds_whoever_looks_the_winner_up(where, knl, recipe, age):
    put(**where, knl=knl, recipe=recipe, inputs=INPUTS, is_old=age != "new", has_steps="no" not in age)
    with pytest.raises(lw.NotTuned, match=r'rests? on .*assume_independent\("y"\)'):
        lw.lookup(SCATTER, inputs=INPUTS, **where)
    assert lw.lookup(PROMISED, inputs=INPUTS, **where).conditions.independent == ("y",)


def test_each_caller_gets_the_fastest_winner_that_it_may(where):
    put(**where, knl=SCATTER, recipe=promising, inputs=INPUTS, name="promising")
    put(**where, knl=SCATTER, recipe=lambda s: s.split("i", 4), inputs=INPUTS, seconds=2.0)
    careful = lw.lookup(SCATTER, inputs=INPUTS, **where)
    assert careful.seconds == 2 and not careful.conditions
    ones = np.ones(64, np.float32)
    assert careful(x=ones, y=0 * ones, to=0 * INPUTS["to"])["y"][0] == 64
    assert lw.lookup(PROMISED, inputs=INPUTS, **where).seconds == 1
    assert lw.lookup(SCATTER, inputs=INPUTS, tune=True, recipe=promising, **where).seconds == 1


def test_an_old_winner_is_served_where_no_promise_can_have_mattered(where):
    put(**where, knl=SCATTER, recipe=lambda s: s.split("i", 4), inputs=INPUTS, is_old=True)
    assert not lw.lookup(SCATTER, inputs=INPUTS, **where).conditions
    inputs = {"x": np.ones(9, np.float32)}
    for code in ("y[i] = 2*x[i]", "x[i] = x[i] + x[0]"):
        put(**where, knl=kernel(code), recipe=lambda s: s.split("i", 4), inputs=inputs, is_old=True, has_steps=False)
        assert lw.lookup(kernel(code), inputs=inputs, **where).recipe == "recipe"


def close(got, expected):
    return np.isclose(got, expected, 0.1)


@pytest.mark.parametrize(
    ("tuned", "allowed", "refused"),
    [
        ((1e-2, 1e-4), [(1e-2, 1e-4), (0.1, 1)], [None, 1e-2, (1e-3, 1), close]),
        (close, [close], [None, 1, lambda got, expected: True]),
        ((0, 0), [None, (0, 0), 1e-9], [close]),
        (None, [None, 1e-2], [(0, 0), close]),
    ],
)
def test_a_tolerance_must_be_allowed(where, tuned, allowed, refused):
    knl, inputs = kernel("y[i] = 2*x[i]"), {"x": np.ones(9, np.float32)}
    put(**where, knl=knl, recipe=spread, inputs=inputs, tolerance=tuned)
    for tolerance in allowed:
        assert bool(lw.lookup(knl, inputs=inputs, tolerance=tolerance, **where).conditions) == (tuned is not None)
    for tolerance in refused:
        with pytest.raises(lw.NotTuned, match="tolerance="):
            lw.lookup(knl, inputs=inputs, tolerance=tolerance, **where)


def test_fixed_values_are_stated_and_kept_to(where):
    knl, x = kernel("y[i] = scale*x[i]", scale=np.float32), np.ones(9, np.float32)
    inputs = {"x": x, "scale": 2}
    put(**where, knl=knl, recipe=lambda s: s.fix(n=9).apply(lp.fix_parameters, scale=2), inputs=inputs)
    winner = lw.lookup(knl, inputs=inputs, **where)
    assert winner.conditions.fixed == {"n": 9, "scale": 2} and winner(x=x)["y"].tolist() == [2] * 9
    for arguments in ({"x": x[:5]}, {"x": x, "n": 5}, {"x": x, "scale": 3}):
        with pytest.raises(lw.Error):
            winner(**arguments)
    with pytest.raises(lw.NotTuned, match=r"has scale=2.0 built in"):
        lw.lookup(knl, inputs=inputs | {"scale": 3}, **where)
    with pytest.raises(lw.NotTuned, match="nearest are at n=9"):
        lw.lookup(knl, inputs=inputs | {"x": x[:5]}, **where)


def test_the_command_line_states_conditions_and_asks_for_them(where, tmp_path, capsys):
    put(**where, knl=SCATTER, recipe=promising, inputs=INPUTS, tolerance=(1e-2, 0))
    (file := tmp_path / "mine.py").write_text(SOURCE)
    store = ["--store", str(where["store"])]
    assert main(["results", *store]) == 0
    assert 'recipe, with assume_independent("y"), tolerance=(0.01, 0)' in capsys.readouterr().out
    export = ["export", f"{file}:scatter", "--inputs", f"{file}:inputs", *store]
    for words, missing in ((["--rtol", "0.1"], "assume_independent"), (["--assume-independent", "y"], "tolerance")):
        assert main(export + words) == 1 and missing in capsys.readouterr().err
    assert main([*export, "--assume-independent", "y", "--tolerance", "1e-2,0", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["conditions"] == {"independent": ["y"], "fixed": {}, "tolerance": {"relative": 0.01, "absolute": 0}}
    assert all(sentence in report["text"] for sentence in Conditions.from_dict(report["conditions"]).sentences())


def test_searches_record_conditions_and_keep_to_their_workers(where, tmp_path, monkeypatch):
    sizes, start = [], build_pool.BuildPool.__init__
    monkeypatch.setattr(build_pool.BuildPool, "__init__", lambda s, n, *rest: sizes.append(n) or start(s, n, *rest))
    options = {"inputs": INPUTS, "tolerance": (1e-2, 0), "workers": 1, "budget": 2, **where}
    result = lw.tune(SCATTER, promising, **options)
    assert (result.baseline.conditions.independent, result.trials[0].conditions.independent) == ((), ("y",))
    assert lw.lookup(PROMISED, inputs=INPUTS, tolerance=1e-2, **where).conditions == result.best.conditions

    dispatcher = lw.tune_sizes(PROMISED, lw.recipe(spread), sizes=[{"n": 64}], **options)
    dispatcher.save(saved := tmp_path / "saved.json")
    loaded = lw.Dispatcher.load(saved, where["device"])
    assert repr(loaded).endswith('with assume_independent("y"), tolerance=(0.01, 0)>') and len(loaded.notes) == 2
    for winner in (loaded, result.trials[0]):
        lw.export(winner, tmp_path / "winner.c")
        assert all(note in (tmp_path / "winner.c").read_text() for note in loaded.notes)
    assert sizes == [1, 1]

    old = json.loads(saved.read_text())
    for variant in old["kernels"][0]["variants"]:
        del variant["conditions"]
        variant["steps"] = PROMISED.to_json()
    saved.write_text(json.dumps(old))
    assert lw.Dispatcher.load(saved, where["device"]).conditions == Conditions(independent=("y",))


def test_a_dispatcher_takes_parts_and_assumes_no_size_for_another_array(where):
    arguments = [
        lp.GlobalArg("a", np.float32, shape=(2, 4), dim_tags="sep,c"),
        lp.GlobalArg("x,y", np.float32, shape=None),
    ]
    code, arguments = "y[i] = a[0, 0]*x[i] + a[1, 3]", [*arguments, lp.ValueArg("n", np.int32)]
    knl = lp.make_kernel("{[i]: 0<=i<n}", code, arguments, lang_version=(2018, 2))
    a, x = np.arange(1, 9, dtype="f4").reshape(2, 4), np.ones(16, "f4")
    inputs = {"a": a, "x": x, "y": 0 * x}
    dispatcher = lw.tune_sizes(knl, lw.recipe(spread), sizes=[{"n": 16}], inputs=inputs, workers=1, **where)
    for winner in (dispatcher, lw.lookup(knl, sizes={"n": 16}, inputs=inputs, **where)):
        assert winner(**inputs)["y"].tolist() == [9] * 16
        with pytest.raises(lw.Error, match="cannot be assumed"):
            winner(a=a, x=x[:4], y=0 * x[:4])


@pytest.mark.parametrize("workers", [0, 1.5, True, "2"])
def test_workers_must_be_a_count(workers):
    with pytest.raises(lw.Error, match="workers must be a whole number"):
        lw.tune(SCATTER, workers=workers)
    with pytest.raises(lw.Error, match="workers must be a whole number"):
        lw.tune_sizes(SCATTER, sizes=[{"n": 1}], workers=workers)


@pytest.mark.parametrize("has_steps", [True, False])
def test_code_from_a_generator_that_misread_the_kernel_is_never_served(where, has_steps, capsys):
    knl, inputs = kernel("y[i] = 2*x[i]"), {"x": np.ones(9, np.float32)}
    put(**where, knl=kernel("y[i] = 3*x[i]"), recipe=spread, inputs=inputs, is_old=True, has_steps=has_steps)
    with closing(sqlite3.connect(where["store"])) as db, db:  # As if this code had been written for `knl`.
        key = kernel_key(make_task(knl, None, inputs, None, where["device"]).schedule.kernel)
        db.execute("UPDATE tasks SET kernel = ?", [key])
    if has_steps:
        winner = lw.lookup(knl, inputs=inputs, **where)
        assert winner(**inputs)["y"].tolist() == [2] * 9 and len(winner.schedule.steps) == 1
    else:
        with pytest.raises(lw.NotTuned, match=r"wrote other code for this kernel, and fails when checked again"):
            lw.lookup(knl, inputs=inputs, **where)
        with closing(Archive(where["store"])) as archive:  # Code that is merely spelt otherwise is as good as ever.
            right = make_task(kernel("y[i] = x[i] + x[i]"), None, inputs, None, where["device"]).program
            archive.add_program(right)
            entry = {"recipe": "sum", "params": {}, "seconds": 2, "spread": 0, "runs": 1, "program": right.digest()}
            archive.add_ranking("None", [entry], is_complete=True)
        assert lw.lookup(knl, inputs=inputs, **where).source == right.source
    assert main(["results", "export", "loopy_kernel", "--store", str(where["store"])]) == 0
    assert '"recipe","ok",1.0' in capsys.readouterr().out


def test_an_old_winner_is_served_where_the_baseline_is_now_cut_into_launches(where, monkeypatch):
    knl, (inputs, _) = rounds(2), rounds_case(2, 9)
    put(**where, knl=knl, recipe=lambda s: s.split("se1", 4), inputs=inputs, is_old=True)
    with closing(sqlite3.connect(where["store"])) as db, db:  # loopy's hash may differ in another process.
        db.execute("UPDATE tasks SET kernel = NULL")
    monkeypatch.setattr(baselines, "_MOST_NESTS", 4)
    assert lw.lookup(knl, inputs=inputs, **where).source == lw.Schedule(knl).split("se1", 4).code("c")
    with pytest.raises(lw.NotTuned):
        lw.lookup(rounds(3), inputs=inputs, **where)


def test_another_generator_finds_none_of_the_stored_builds(monkeypatch):
    before = schedule_key(PROMISED)
    assert before != schedule_key(lw.Schedule(SCATTER))
    monkeypatch.setattr(build_service, "generator_version", lambda: "another")
    assert schedule_key(PROMISED) != before
