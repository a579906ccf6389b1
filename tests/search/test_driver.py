"""Whole searches, with real workers."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import loopy as lp
import numpy as np
import pytest

import loopwright as lw
from loopwright.search.recordings import reading
from loopwright.search.workers.build_pool import BuildPool
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.process import Worker, WorkerTimedOut

pytestmark = pytest.mark.usefixtures("as_default")

needs_proc = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")

VOLATILE = "((volatile __typeof__(out[0]) *) out)"  # Which keeps OpenCL's address space.
SEGFAULT = f"{VOLATILE}[-(1L << 44)] = 1;"
FOREVER = f"while ({VOLATILE}[0] != 12345.0f) {{}}"


def doubling(code="out[i] = 2*x[i]", text=None, domain="{[i]: 0<=i<n}"):
    extra = [lp.CInstruction([], text, assignees="out[0]", depends_on=frozenset(["a"]))] if text else []
    arguments = [lp.GlobalArg("x,out", np.float32, shape=("n",)), lp.ValueArg("n", np.int32)]
    return lp.make_kernel(domain, [code + " {id=a}", *extra], arguments, lang_version=(2018, 2))


def spread(knl, size):
    return lp.split_iname(knl, "i", size, outer_tag="g.0", inner_tag="l.0")


@lw.recipe
def moody(s, *, mood):
    lw.require(mood != "picky", "not today")
    if mood == "hangs":
        time.sleep(1000)
    if mood == "aborts":
        os.abort()
    if mood == "upsets loopy":
        return s.apply(lp.split_iname, "i", 4, outer_tag="g.0").apply(lp.tag_inames, {"i_inner": "g.0"})
    if mood in ("segfaults", "never ends", "does not compile"):
        text = {"segfaults": SEGFAULT, "never ends": FOREVER}.get(mood, "not C;")
        return s.apply(lambda knl: doubling(text=text))
    if mood == "wrong":
        return s.apply(lambda knl: doubling("out[i] = 3*x[i]"))
    return s.split("i", 2**20 if mood == "too big" else 16, outer="g.0", inner="l.0")


def rows(path, table):
    with closing(sqlite3.connect(path, timeout=60)) as db:
        return db.execute(f"SELECT * FROM {table}").fetchall()


def processes():
    """The state and the parent of each live process."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
        except (OSError, ValueError):
            continue
        if state != "Z":
            found[int(stat.parent.name)] = (state, int(parent))
    return found


def children(pid):
    return {child: state for child, (state, parent) in processes().items() if parent == pid}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.devices("native", "opencl")
def test_each_failure_gets_its_status_while_the_search_goes_on(tmp_path):
    statuses = {
        "hangs": "timeout",
        "fine": "ok",
        "aborts": "crashed",
        "segfaults": "crashed",
        "never ends": "timeout",
        "wrong": "wrong",
        "too big": "rejected",
        "picky": "rejected",
        "upsets loopy": "build_failed",
        "does not compile": "build_failed",
        "fine again": "ok",
    }
    others = children(os.getpid()).keys()
    space = lw.Space(mood=list(statuses))
    options = {"sizes": {"n": 2**21}, "budget": 99, "timeout": 5, "strategy": "exhaustive", "store": tmp_path / "store"}
    result = lw.tune(doubling(), moody, space, **options)
    trials = {trial.params["mood"]: trial for trial in result.trials}
    assert {mood: trial.status for mood, trial in trials.items()} == statuses
    assert trials["aborts"].reason.startswith("the recipe died with SIGABRT")
    assert trials["segfaults"].reason.startswith("the kernel died with SIG")
    assert "the limit is" in trials["too big"].reason
    assert trials["hangs"].schedule is None
    assert trials["fine"].is_reused != trials["fine again"].is_reused, "the same code is measured once"
    assert result.failures == {"timeout": 2, "crashed": 2, "rejected": 2, "build_failed": 2, "wrong": 1}
    assert result.best.seconds <= result.baseline.seconds
    with pytest.raises(lw.Error, match=r"moody\(mood='wrong'\) cannot be called"):
        trials["wrong"](x=np.ones(4, np.float32))
    assert children(os.getpid()).keys() <= others
    assert result.is_local_optimum or result.best is result.baseline

    with pytest.warns(UserWarning, match=r"1 timeout, such as .* the recipe was still running after 5 s"):
        lw.tune(doubling(), moody, lw.Space(mood=["hangs"]), **options | {"timeout": 1})  # Known, so not run for 1 s.


@pytest.mark.devices("native", "opencl")
def test_ctrl_c_returns_the_best_so_far_and_later_runs_resume(device, tmp_path, monkeypatch):
    def press_ctrl_c(progress):
        if progress.done:
            signal.raise_signal(signal.SIGINT)

    x = np.linspace(1, 2, 50_000, dtype=np.float32)
    options = {"inputs": {"x": x}, "reference": lambda x: 2 * x, "store": tmp_path / "store", "budget": 3}
    search = (doubling(), spread, lw.Space(size=[8, 64, 256, 512]))
    first = lw.tune(*search, progress=press_ctrl_c, **options)
    assert first.interrupted and len(first.trials) == 1 and first.best.status == "ok"

    heard = []
    second = lw.tune(*search, progress=heard.append, **options)
    assert not second.interrupted and second.baseline.is_reused
    assert [trial.params for trial in second.trials if trial.is_reused] == [first.trials[0].params]
    assert [(progress.done, progress.budget) for progress in heard] == [(0, 3), (1, 3), (2, 3), (3, 3)]
    assert second.best.is_finalist and second.best.runs > 1 and second.ranking[0] is second.best
    assert sum(second.time_spent.values()) == pytest.approx(second.elapsed)
    assert json.loads(json.dumps(second.to_dict(), allow_nan=False))["best"]["seconds"] == second.best.seconds
    assert not second.failures
    second.save(tmp_path / "saved.json")
    for recording in (*reading.read(tmp_path / "saved.json"), *reading.read(tmp_path / "store")):
        assert sorted(row.seconds for row in recording.rows) == sorted(trial.seconds for trial in second.ranking)
    trial = second.trials[0]
    assert trial.line == f"knl = spread(knl, size={trial.params['size']})"
    assert trial.schedule.code(device.target) == trial.source
    assert trial(x=x[:7])["out"].tolist() == (2 * x[:7]).tolist()

    monkeypatch.setattr(DeviceClient, "call", lambda *args, **kwargs: pytest.fail("the device was used again"))
    third = lw.tune(*search, **options)
    assert [(t.params, t.seconds) for t in third.ranking] == [(t.params, t.seconds) for t in second.ranking]
    assert third.best.source == second.best.source


@needs_proc
def test_a_mistake_found_after_the_builders_have_started_leaves_none_behind():
    others = children(os.getpid()).keys()
    with pytest.raises(lw.Error, match="no device 'abacus'"):
        lw.tune(doubling(), sizes={"n": 8}, device="abacus", store=False)
    assert children(os.getpid()).keys() <= others


def test_a_worker_that_cannot_import_says_why(tmp_path):
    worker = Worker("no_such_module.Service", tmp_path)
    wait_until(worker.connection.poll)
    worker.begin()
    with pytest.raises(lw.Error, match="No module named 'no_such_module'"):
        worker.receive()


def test_a_bug_in_a_recipe_stops_the_run_with_the_users_traceback():
    def careless(knl, size):
        return lp.split_iname(knl, "i", sise)  # noqa: F821

    with pytest.raises(NameError, match="sise") as caught:
        lw.tune(doubling(), careless, lw.Space(size=[2]), sizes={"n": 8}, store=False)
    assert caught.traceback[-1].name == "careless"


def test_a_space_where_everything_fails_counts_the_reasons():
    with pytest.warns(UserWarning, match=r"all 3 candidates failed:\n  3 rejected, such as spread\(size=\d+\): a work"):
        result = lw.tune(doubling(), spread, lw.Space(size=[2**20, 2**21, 2**22]), sizes={"n": 2**22}, store=False)
    assert result.best is result.baseline


def test_a_baseline_that_never_ends_is_cut_short_and_the_time_limit_ends_the_search():
    @lw.recipe(space=lw.Space(mood=["fine", "hangs"]), starts=[{"mood": "fine"}])
    def cure(s, *, mood):
        return moody(lw.Schedule(doubling()), mood=mood)

    stuck = doubling(text=f"if (n > 5000) {FOREVER}")
    result = lw.tune(stuck, cure, sizes={"n": 9000}, reference=lambda x: 2 * x, time_limit=4, timeout=900, store=False)
    assert result.baseline.status == "timeout" and result.speedup() is None
    assert [trial.params for trial in result.trials] == [result.best.params] == [{"mood": "fine"}]


def test_a_kernel_that_no_recipe_changes_is_its_own_winner():
    result = lw.tune(doubling(), lambda knl: knl, sizes={"n": 100}, budget=1, store=False, cold_cache=True)
    assert result.best is result.baseline and [trial.is_reused for trial in result.trials] == [True]
    assert result.best(x=np.ones(3, np.float32))["out"].tolist() == [2, 2, 2]


@needs_proc
def test_builders_stand_still_while_a_cpu_is_timed(device, tmp_path, monkeypatch):
    others = children(os.getpid()).keys()
    with closing(BuildPool(2, tmp_path, timeout=9)) as pool:
        builders = children(os.getpid()).keys() - others

        def stopped():
            return [children(os.getpid())[pid] == "T" for pid in builders]

        with closing(DeviceClient(device, tmp_path, pool)) as client:
            monkeypatch.setattr(client._worker, "call", lambda *args, **limits: wait_until(lambda: all(stopped())))
            if device.kind == "cpu":
                client.call("repeat", timeout=9, timed=True)
        assert stopped() == [False, False]


@pytest.mark.parametrize("is_busy", [False, True])
def test_time_lost_to_a_busy_machine_is_not_held_against_a_worker(tmp_path, monkeypatch, is_busy):
    worker = Worker("threading.Event", tmp_path)
    try:
        worker.begin()
        worker.receive()
        monkeypatch.setattr(worker, "_queued", lambda: {"thread": time.monotonic() * is_busy})
        if is_busy:
            assert worker.call("wait", 0.2, timeout=0.05, grace=200) is False
        with pytest.raises(WorkerTimedOut):
            worker.call("wait", timeout=0.05, grace=0.1 if is_busy else 200)
    finally:
        worker.kill()


SCRIPT = """
import pathlib, sys, time
import loopy as lp, numpy as np, loopwright as lw
from loopwright.search.workers.device_client import DeviceClient

def doubling(*extra):
    arguments = [lp.GlobalArg("x,out", np.float32, shape=("n",)), lp.ValueArg("n", np.int32)]
    return lp.make_kernel("{[i]: 0<=i<n}", ["out[i] = 2*x[i] {id=a}", *extra], arguments, lang_version=(2018, 2))

def recipe(knl, size):
    if size:
        return lp.split_iname(knl, "i", size)
    while not finished.exists():
        time.sleep(0.05)
    return doubling(lp.CInstruction([], forever, assignees="out[0]", depends_on=frozenset(["a"])))

def report(progress):
    if progress.done:
        finished.touch()

def call(self, method, *arguments, call=DeviceClient.call, **options):
    if method == "load" and "12345" in arguments[0].program.source:
        print("running", flush=True)
    return call(self, method, *arguments, **options)

finished, forever, DeviceClient.call = pathlib.Path(sys.argv[1] + ".finished"), sys.argv[2], call
space = lw.Space(size=[4, 0])
lw.tune(doubling(), recipe, space, sizes={"n": 64}, store=sys.argv[1], strategy="exhaustive", budget=2, progress=report)
"""


@needs_proc
def test_kill_9_in_mid_kernel_loses_no_trial_and_leaves_no_worker(tmp_path):
    (script := tmp_path / "no_main_guard.py").write_text(SCRIPT)
    command, environment = (
        [sys.executable, script, tmp_path / "store", FOREVER],
        {**os.environ, "TMPDIR": str(tmp_path)},
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        try:
            assert parent.stdout.readline() == b"running\n"
            time.sleep(0.5)
            workers = children(parent.pid)
        finally:
            parent.kill()
    assert len(workers) >= 2
    wait_until(lambda: not workers.keys() & processes().keys())
    stored = {(row[1], row[2], row[5]) for row in rows(tmp_path / "store", "trials")}
    assert stored == {("untransformed", "{}", "ok"), ("recipe", '{"size": 4}', "ok")}


def test_the_device_worker_does_not_import_loopy():
    modules = "loopwright.search.workers.main, loopwright.search.workers.device_service"
    script = f"import sys, {modules}; sys.exit('loopy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_bug_in_the_generator_is_reported_as_ours_and_costs_only_its_candidate(tmp_path):
    @lw.recipe
    def sabotaged(s, *, size):
        from loopwright.codegen import generate

        # This runs in the worker, so it can break the generator for one candidate.
        sound = vars(generate).setdefault("sound_prepare", generate.prepare)
        generate.prepare = sound if size == 8 else lambda unit: {}["oops"]
        s = s.split("i", size)
        if size == 32:
            s.program()
        return s

    options = {"sizes": {"n": 64}, "strategy": "exhaustive", "store": tmp_path / "store"}
    with pytest.warns(UserWarning, match=r"(?s)goes on without sabotaged\(size=\d+\): internal error.*Traceback"):
        result = lw.tune(doubling(), sabotaged, lw.Space(size=[16, 8, 32]), **options)
    assert [trial.status for trial in result.trials] == ["build_failed", "ok", "build_failed"]
    for trial in result.trials[::2]:
        assert trial.reason.startswith("internal error in Loopwright (KeyError: 'oops')")
    assert [status for _, _, status, *_ in rows(tmp_path / "store", "builds")] == ["ok"]
