"""One search over sizes, with real workers, and all that can then be done with its dispatcher and its store."""

import contextlib
import io
import json
import shutil
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest
from stepping import make_default

import loopwright as lw
from loopwright.cli import files, main

pytestmark = pytest.mark.slow

KERNEL = """
import loopy as lp
import numpy as np
import loopwright as lw


def rows(width=3, scale=2):
    arguments = [lp.GlobalArg("a", np.float32, shape=(width, "n")), lp.GlobalArg("out", np.float32, shape=("n",)), ...]
    domain = f"{{[i, j]: 0 <= i < n and 0 <= j < {width}}}"
    return lp.make_kernel(domain, f"out[i] = {scale} * sum(j, a[j, i])", arguments, name="rows", lang_version=(2018, 2))


@lw.recipe(space=lw.Space(kind=["wrong", "vectors", "picky"]), starts=[{"kind": "vectors"}, {"kind": "wrong"}])
def blocked(s, *, kind):
    lw.require(kind != "picky", "not this one")
    s = s.split("i", 8, names="vector,lane").vectorize("lane").split("vector", 4096, outer="g.0")
    if kind == "wrong":  # Only at sizes far above the awkward small ones.
        s = s.apply(limited)
    return s


def limited(unit):
    knl, small = unit.default_entrypoint, frozenset([lp.symbolic.parse("n <= 150000")])
    return unit.with_kernel(knl.copy(instructions=[each.copy(predicates=small) for each in knl.instructions]))
"""


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        status = main([*map(str, words), "--json"])
    return {"status": status, **json.loads(said.getvalue())}


def error(*words):
    report = command(*words)
    assert report["status"] and "traceback" not in report["error"], report
    return report["error"]["message"]


@pytest.fixture(scope="module", params=["native", "opencl"])
def default(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        make_default(device := request.getfixturevalue(request.param), monkeypatch)
        yield device


@pytest.fixture(scope="module")
def run(default, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    (folder / "mine.py").write_text(KERNEL)
    (folder / "sizes.csv").write_text("\ufeffOur sizes;\r\n\r\nN;Width\r\n1e5;3\r\n2e5;3\r\n1e5;3\r\n5e4;2\r\n")
    run = SimpleNamespace(kernel=f"{folder}/mine.py:rows", store=folder / "store.sqlite", saved=folder / "rows.json")
    run.make, run.recipe = files.load(run.kernel, "", bool), f"{folder}/mine.py:blocked"
    words = ["--sizes", folder / "sizes.csv", "--recipe", run.recipe, "--budget", 3, "--timeout", 120]
    run.report = command("tune", run.kernel, *words, "--store", run.store, "--save", run.saved)
    assert run.report["status"] == 0, run.report["error"]
    return run


def test_the_dispatcher_serves_every_size_of_each_kernel(run):
    sizes = [{"n": 100_000, "width": 3}, {"n": 200_000, "width": 3}, {"n": 50_000, "width": 2}]
    assert [row["sizes"] for row in run.report["timed"]] == sizes
    assert 0 < run.report["held_out"] <= 1
    dispatcher = lw.Dispatcher.load(run.saved)
    for shape in [(3, 1), (3, 13), (3, 100_000), (3, 160_001), (2, 77)]:
        a = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_allclose(dispatcher(a=a)["out"], 2 * a.sum(axis=0), atol=1e-5)
    with pytest.raises(lw.Error, match=r"a \(4, 9\) fit none of the kernels .* width=3; width=2"):
        dispatcher(a=np.ones((4, 9), np.float32))


def test_a_variant_that_is_wrong_at_one_size_is_used_at_none(run):
    query = """SELECT sizes, status FROM trials JOIN tasks ON key = task WHERE params LIKE '%wrong%'"""
    with contextlib.closing(sqlite3.connect(run.store)) as db:
        assert {('{"n": 100000}', "ok"), ('{"n": 200000}', "wrong")} <= {*db.execute(query)}
    first_kernel = json.loads(run.saved.read_text())["kernels"][0]
    assert all(variant["params"] != {"kind": "wrong"} for variant in first_kernel["variants"])


def test_only_the_first_size_may_go_over_the_time_limit(run):
    sizes = [{"n": n} for n in (100, 200, 300)]
    with pytest.warns(UserWarning, match="only 1 of the 3 sizes"):
        dispatcher = lw.tune_sizes(run.make(), sizes=sizes, time_limit=0.2, store=False)
    assert dispatcher(a=np.ones((3, 5), np.float32))["out"].tolist() == [6] * 5


def test_lookup_gives_the_stored_winner_or_says_what_there_is(run, default, tmp_path):
    winner = lw.lookup(run.make(), sizes={"n": 200_000}, store=run.store)
    assert winner.is_reused and winner.seconds == run.report["timed"][1]["best_seconds"]
    assert winner(a=np.ones((3, 5), np.float32))["out"].tolist() == [6] * 5
    assert winner.schedule.code(default.target) == winner.source
    with pytest.raises(lw.NotTuned, match=r"no winner is stored for rows n=90000 on .* nearest are at n=100000; n=2"):
        lw.lookup(run.make(), sizes={"n": 90_000}, store=run.store)
    with pytest.raises(lw.NotTuned, match="for other dtypes, options or versions"):
        lw.lookup(run.make(scale=3), sizes={"n": 200_000}, store=run.store)
    with pytest.raises(lw.NotTuned, match="There is one on"):
        lw.lookup(run.make(), sizes={"n": 200_000}, store=run.store, device="gfx90a")
    with pytest.raises(lw.NotTuned, match=r"gemm m=8 .* there is no store"):
        lw.lookup("gemm", sizes={"m": 8}, store=tmp_path / "none")
    assert not (tmp_path / "none").exists()
    with pytest.raises(lw.Error, match="budget only with tune=True"):
        lw.lookup("gemm", budget=3)


def test_lookup_needs_no_equal_kernel_key(run, monkeypatch):
    monkeypatch.setattr("loopwright.search.lookup.kernel_key", lambda kernel: "under another hash seed")
    winner = lw.lookup(run.make(), sizes={"n": 200_000}, store=run.store)
    assert winner.seconds == run.report["timed"][1]["best_seconds"]


def test_lookup_tunes_only_when_it_must(run, monkeypatch):
    asked = []
    monkeypatch.setattr("loopwright.search.driver.tune", lambda *_, **o: asked.append(o) or SimpleNamespace(best="new"))
    assert lw.lookup(run.make(), sizes={"n": 200_000}, store=run.store, tune=True, budget=3).is_reused
    assert lw.lookup(run.make(), sizes={"n": 9}, store=run.store, tune=True, budget=3) == "new"
    assert [(options["sizes"], options["budget"], options["store"]) for options in asked] == [({"n": 9}, 3, run.store)]


@pytest.mark.parametrize("default", ["opencl"], indirect=True)
def test_export_from_the_command_line_and_from_python(run, tmp_path):
    assert "several kernels. Name one: width=3; width=2" in error("export", run.saved)
    command("export", run.saved, "width=3", "--out", tmp_path / "one.h")
    lw.export(lw.Dispatcher.load(run.saved), tmp_path / "two.h", settings={"width": 3})
    assert (tmp_path / "one.h").read_bytes() == (tmp_path / "two.h").read_bytes()

    winner = lw.lookup(run.make(), sizes={"n": 200_000}, store=run.store)
    lw.export(winner, tmp_path / "winner.cl")
    text = command("export", run.kernel, "n=2e5", "--store", run.store)["text"]
    assert text == (tmp_path / "winner.cl").read_text() and text.rstrip().endswith(winner.source.rstrip())
    assert "Run `loopwright tune`" in error("export", run.kernel, "n=7", "--store", run.store)
    own = run.kernel.rpartition(":")[0]
    assert "would write over" in error("export", run.kernel, "n=2e5", "--store", run.store, "--out", own)


def test_stores_are_listed_merged_and_pruned(run, tmp_path):
    def listed(store, *words):
        return command("results", *words, "--store", store)["results"]

    everything = listed(run.store)
    assert [row["sizes"]["n"] for row in everything] == [50_000, 100_000, 200_000]
    assert listed(run.store, "rows", "n=1e5") == everything[1:2]
    assert listed(run.store, "--device", "no such") == listed(run.store, "--older-than", 1) == []
    assert "no kernel 'row'" in error("results", "row", "--store", run.store)
    assert "kind" in command("results", "export", "n=1e5", "--store", run.store)["text"]

    ours, theirs, team = (tmp_path / name for name in ("ours", "theirs", "team"))
    shutil.copy(run.store, ours), shutil.copy(run.store, theirs)
    assert "would empty the store" in error("results", "prune", "--all", "--store", ours)
    assert command("results", "prune", "--dry-run", "--store", ours)["trials"] > 0 and listed(ours) == everything
    command("results", "prune", "n=1e5", "--all", "--store", ours)
    command("results", "prune", "--store", theirs)
    assert [row["winner"] for row in listed(theirs)] == [row["winner"] for row in everything]
    assert all(new["trials"] < old["trials"] for new, old in zip(listed(theirs), everything, strict=True))

    assert command("results", "merge", ours, "--store", team)["searches"] == 2
    assert command("results", "merge", theirs, team, "--store", team)["searches"] == 1
    assert command("results", "merge", ours, theirs, "--store", team)["rows"] == 0
    assert lw.lookup(run.make(), sizes={"n": 100_000}, store=team).seconds == everything[1]["winner"]["seconds"]

    # A fault outlives a later pass, in whichever direction the stores are merged.
    with contextlib.closing(sqlite3.connect(theirs)) as db, db:
        db.execute("UPDATE measurements SET status = 'wrong', made_at = 1")
    command("results", "merge", theirs, "--store", team), command("results", "merge", run.store, "--store", theirs)
    assert {row["winner"] is None for row in listed(team) + listed(theirs)} == {True}

    (tmp_path / "junk").write_text("junk" * 200)
    before = ours.read_bytes()
    assert "damaged" in error("results", "merge", run.store, tmp_path / "junk", "--store", ours)
    assert "no store" in error("results", "merge", tmp_path / "missing", "--store", ours)
    assert ours.read_bytes() == before


def test_dump_writes_every_step_and_every_candidate(run, tmp_path):
    words = ["dump", run.kernel, "n=100", "--recipe", run.recipe]
    assert command(*words, "--steps", "--all", "--out", tmp_path)["status"] == 0
    steps = [path.read_text() for path in sorted(tmp_path.glob("rows.step-*.cl"))]
    assert len(steps) == 4 and "vectorize(" in steps[2] and "float8" in steps[2] and "float8" not in steps[1]
    assert steps[-1].endswith((tmp_path / "rows.cl").read_text())
    index = json.loads((tmp_path / "rows.candidates.json").read_text())["candidates"]
    assert [entry["reason"] for entry in index] == ["", "", "not this one"]
    assert len(list(tmp_path.glob("rows.candidate-*.cl"))) == 2
    command(*words, "--all", "--set", "kind=vectors", "--out", tmp_path / "one")
    assert len(list(tmp_path.glob("one/rows.candidate-*.cl"))) == 1
    assert "add --out" in error(*words, "--all")


@pytest.mark.parametrize(
    ("knl", "options", "message"),
    [
        ("gemm", {"sizes": [{"m": 8}, {"m": 8, "layout": "tn"}]}, "m=8 and m=8 layout=tn give different kernels"),
        ("gemm", {"sizes": [{"m": 8}, {"m": 0}]}, "at m=0: gemm: m must be an integer"),
        ("gemm", {"sizes": {"m": 8}}, "sizes must be a list of dicts"),
        ("gemm", {"sizes": []}, "sizes must be a list of dicts"),
        ("gemm", {"sizes": "square", "variants": 0}, "variants must be a whole number"),
        ("gem", {"sizes": "square"}, "no kernel 'gem'"),
        (3, {"sizes": [{"n": 1}]}, "expected a library kernel's name"),
    ],
)
def test_mistakes_are_refused_before_any_search(knl, options, message):
    with pytest.raises(lw.Error, match=message):
        lw.tune_sizes(knl, **options)
