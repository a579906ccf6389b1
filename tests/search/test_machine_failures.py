"""What the machine does to a candidate is reported, and not held against it."""

import errno
import os
import pickle
import resource
import shlex
import signal
import subprocess
import sys
from contextlib import closing

import loopy as lp
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.native import compiler
from loopwright.common.errors import BuildError
from loopwright.search.failures import FailedControl, as_failure
from loopwright.search.measurement import Cause, Measurement
from loopwright.search.store.database import Store
from loopwright.search.workers.build_pool import BuildPool
from loopwright.search.workers.control import Control
from loopwright.search.workers.device_client import DeviceClient
from loopwright.search.workers.process import Worker

KNL = lp.add_dtypes(lp.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", lang_version=(2018, 2)), {"x": np.float32})


def test_the_baseline_stands_in_until_the_machine_has_recovered(native, tmp_path):
    (flag := tmp_path / "unwell").touch()

    @lw.recipe(space=lw.Space(size=[2, 4, 8]))
    def unlucky(s, *, size):
        if flag.exists():
            if size == 2:
                raise MemoryError
            if size == 4:
                raise OSError(errno.ENOSPC, "Auf dem Gerät ist kein Speicherplatz mehr verfügbar")
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # Only this worker and its compiler are short.
        return s.split("i", size)

    where = {"sizes": {"n": 64}, "device": native, "store": tmp_path / "store"}
    options = {"strategy": "exhaustive", "workers": 1, **where}
    with pytest.warns(UserWarning) as warned:
        first = lw.tune(KNL, unlucky, **options)
    assert first.best is first.baseline and first.best(x=np.ones(2, "f4"))["y"].tolist() == [2, 2]
    assert tuple(str(warning.message) for warning in warned) == first.notes
    assert "all 3 candidates failed" in first.notes[0] and "out of memory" in first.notes[0]
    assert "made 2 of the trials fail" in first.notes[1]
    with closing(Store(where["store"])) as store:
        assert {trial["params"].get("size") for trial in store.trials(store.tasks()[0]["key"])} == {None, 8}
    assert lw.lookup(KNL, **where).recipe == "untransformed"

    flag.unlink()
    heard = []
    lw.lookup(KNL, tune=True, recipe=unlucky, progress=heard.append, **options)
    assert [(news.trial.status, news.trial.is_reused) for news in heard] == [("ok", True)] + 3 * [("ok", False)]
    assert lw.lookup(KNL, tune=True, progress=pytest.fail, **where).is_reused


def test_a_dispatcher_whose_candidates_all_fail_holds_the_baseline(native):
    never = lw.recipe(lambda s: lw.require(False, "not today"))
    with pytest.warns(UserWarning, match="(?s)the only candidate failed.*not today"):
        dispatcher = lw.tune_sizes(KNL, never, sizes=[{"n": 9}], budget=1, workers=1, device=native, store=False)
    assert dispatcher(x=np.ones(2, "f4"))["y"].tolist() == [2, 2] and "not today" in dispatcher.notes[0]


def test_a_size_of_zero_is_refused_before_any_other_is_searched(native):
    with pytest.raises(lw.Error, match="at n=0: every output is empty"):
        lw.tune_sizes(KNL, sizes=[{"n": 9}, {"n": 0}], device=native, store=False, progress=pytest.fail)
    with pytest.raises(lw.Error, match="every output is empty at n=0"):
        lw.lookup(KNL, sizes={"n": 0}, device=native, store=False)


def test_a_failure_lasts_only_if_a_tiny_kernel_works(native, tmp_path, monkeypatch):
    flag, script = tmp_path / "unwell", tmp_path / "cc"
    real = shlex.join(compiler.find().command)
    script.write_text(f'#!/bin/sh\ntest -e {shlex.quote(str(flag))} && echo kaputt >&2 && exit 1\nexec {real} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    failures = [Measurement("crashed", "it died", cause=Cause.FAULT), Measurement("timeout", "it hung", limit=60)]
    with closing(DeviceClient(native, tmp_path, BuildPool(0, tmp_path, 9))) as client:
        control = Control(native, client)
        assert list(map(control.attributed, failures)) == failures
        flag.touch()
        for found in map(control.attributed, failures):
            assert found.is_external and not found.is_lasting and found.reason.endswith("kaputt")
        assert control.attributed(Measurement("wrong", "it is off")).is_lasting


def test_a_failed_control_travels_from_a_node_of_a_cluster():
    error = pickle.loads(pickle.dumps(FailedControl(BuildError("no output"), "no room")))
    found = as_failure(error, "the compiler", 1)
    assert (found.status, found.cause) == ("build_failed", Cause.EXTERNAL)
    assert found.reason.startswith("no output") and found.reason.endswith("no room")


@pytest.mark.parametrize(
    ("number", "runs_kernels", "cause"),
    [
        (signal.SIGKILL, True, Cause.EXTERNAL),
        (signal.SIGTERM, True, Cause.EXTERNAL),
        (signal.SIGXCPU, False, Cause.EXTERNAL),
        (signal.SIGABRT, True, Cause.UNPROVEN),
        (signal.SIGSEGV, False, Cause.UNPROVEN),
        (signal.SIGSEGV, True, Cause.FAULT),
    ],
)
def test_only_the_processor_ends_a_worker_for_its_candidate(tmp_path, monkeypatch, number, runs_kernels, cause):
    monkeypatch.chdir(tmp_path)  # For a core file.
    worker = Worker("threading.Event", tmp_path, runs_kernels=runs_kernels)
    os.kill(worker._process.pid, number)
    worker.begin()
    with pytest.raises(lw.Error, match=number.name) as caught:
        worker.receive()
    assert as_failure(caught.value, "the kernel", 1).cause is cause


def test_at_a_process_limit_fewer_workers_do_and_none_is_a_clear_error(tmp_path, monkeypatch):
    allowed = [subprocess.Popen]

    def limited(*args, **options):
        if not allowed:
            raise BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
        return allowed.pop()(*args, **options)

    monkeypatch.setattr(subprocess, "Popen", limited)
    with closing(BuildPool(3, tmp_path, 9)) as pool:
        assert pool.size == 1
    with pytest.raises(lw.Error, match=r"cannot be started .* limits on processes"):
        BuildPool(3, tmp_path, 9)


@pytest.mark.slow
def test_the_command_line_needs_no_cache_folder(tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder under it.
    environment = os.environ | dict.fromkeys(["XDG_CACHE_HOME", "LOOPWRIGHT_CACHE_DIR"], str(tmp_path / "file" / "x"))
    command = [sys.executable, "-m", "loopwright", "list"]
    done = subprocess.run(command, env=environment | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "gemm" in done.stdout and "None" not in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
