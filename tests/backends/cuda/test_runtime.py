"""The driver-API runtime, and whole searches on it."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw
from loopwright.backends.devices import open_runtime, resolve
from loopwright.backends.resources import resources_of

pytestmark = pytest.mark.gpu
on_stand_in = pytest.mark.skipif("STAND_IN_FOLDER" not in os.environ, reason="injects faults into the stand-in driver")


def doubling():
    return schedule("{[i]: 0 <= i < n}", "out[i] = 2*a[i]", {"a": "n", "out": "n"})


def test_a_gpu_is_the_default_and_agrees_with_its_profile(gpu):
    assert resolve() == resolve("gpu") == resolve("cuda") == gpu
    with pytest.raises(lw.Error, match=r"no device 'cuda:99'. The devices are cuda:0"):
        resolve("cuda:99")
    if gpu.arch in ("sm_80", "sm_90"):
        limits = "local_bytes max_groups max_group_shape unit_groups unit_items unit_registers unit_local_bytes"
        assert all(getattr(gpu, name) == getattr(resolve(gpu.arch), name) for name in limits.split())


def test_a_binary_is_built_again_where_its_alignment_does_not_hold(gpu):
    s = schedule(["{[r]: 0 <= r < 2}", "{[i]: 0 <= i < n}"], "out[r, i] = 2*a[r, i]", {"a": "2, n", "out": "2, n"})
    program = s.split("i", 4, names="vector,lane", outer="g.0").vectorize("lane").program("cuda")
    runtime = open_runtime(gpu)
    binary = runtime.build(program, {"n": 8})
    assert resources_of(binary)[0].registers > 0
    for n in (8, 9):
        a, found = numbers(2, n), np.empty((2, n), np.float32)
        source, whole = runtime.allocate(a.nbytes), runtime.allocate(4096 + a.nbytes)
        runtime.write(source, a)
        assert runtime.bind(program, {"a": source, "out": runtime.view(whole, 4096, a.nbytes), "n": n}, binary)() > 0
        runtime.copy(source, runtime.view(whole, 4096, a.nbytes), a.nbytes)
        runtime.read(source, found)
        np.testing.assert_array_equal(found, 2 * a)


def test_memory_that_runs_out_is_reported_and_comes_back(gpu):
    runtime = open_runtime(gpu)
    with pytest.raises(lw.Error, match=rf"could not allocate {2 * gpu.global_bytes} bytes: the GPU is out of memory"):
        runtime.allocate(2 * gpu.global_bytes)
    for _ in range(10):
        runtime.allocate(gpu.global_bytes // 8)
    agrees(doubling(), gpu, ({"a": numbers(5)}, {"out": 2 * numbers(5)}), ({"a": numbers(0)}, {"out": numbers(0)}))


def blocked(s, *, items):
    return s.split("i", items, outer="g.0", inner="l.0")


def search(points, **options):
    space = lw.Space.of(points)
    options |= {"sizes": {"n": 1000}, "device": "cuda:0", "strategy": "exhaustive", "store": False}
    result = lw.tune(doubling().kernel, lw.recipe(blocked), space, **options)
    np.testing.assert_array_equal(result.best(a=numbers(77))["out"], 2 * numbers(77))
    return {trial.params["items"]: trial for trial in result.trials if trial.params}


@on_stand_in
def test_a_search_outlives_injected_faults(gpu, monkeypatch):
    monkeypatch.setenv("STAND_IN_ILLEGAL_BLOCK", "16")
    monkeypatch.setenv("STAND_IN_HUNGRY_BLOCK", "8")
    log = os.path.join(os.environ["STAND_IN_FOLDER"], "contexts")
    open(log, "w").close()
    trials = search([{"items": items} for items in (8, 16, 32, 64, 2048)], cold_cache=True)
    statuses = {items: trial.status for items, trial in trials.items()}
    assert statuses == {8: "crashed", 16: "crashed", 32: "ok", 64: "ok", 2048: "rejected"}
    assert "out of memory" in trials[8].reason and "CUDA_ERROR_ILLEGAL_ADDRESS" in trials[16].reason
    assert [(used.threads, used.spill_bytes, used.occupancy) for used in trials[64].resources] == [(64, 0, 1.0)]
    with open(log) as openers:  # The device worker, and a fresh one after the illegal access.
        assert len(set(openers.read().split()) - {str(os.getpid())}) >= 2


@on_stand_in
def test_everything_is_given_back_to_the_driver(gpu):
    import stand_in_driver

    run = doubling().compile(gpu)
    run(a=numbers(5))
    gc.collect()
    before = len(stand_in_driver.allocations), sum("time" in kept for kept in stand_in_driver.objects.values())
    run(a=numbers(5))
    assert (
        len(stand_in_driver.allocations),
        sum("time" in kept for kept in stand_in_driver.objects.values()),
    ) == before
    assert stand_in_driver.contexts() == []


@on_stand_in
def test_an_old_driver_is_named(gpu):
    command = [sys.executable, "-c", "from loopwright.backends.devices import resolve; resolve('cuda:0')"]
    done = subprocess.run(command, env=os.environ | {"STAND_IN_VERSION": "12040"}, capture_output=True, text=True)
    assert "the driver supports CUDA 12.4, which is too old for NVRTC 13" in done.stderr


def test_a_real_illegal_address_is_sticky_and_says_so(gpu):
    script = """
import loopwright as lw, loopy as lp, numpy as np
data = [lp.GlobalArg("a", "f4", "n"), lp.GlobalArg("at", "i8", ()), lp.GlobalArg("out", "f4", "n"), ...]
run = lw.Schedule(lp.make_kernel("{[i]: 0 <= i < n}", "out[i] = a[at]", data, lang_version=(2018, 2))).compile("cuda:0")
for at in (0, -2**29, 0):
    try:
        print(run(a=np.ones(1, "f4"), at=np.array(at))["out"])
    except lw.Error as error:
        print(type(error).__name__, error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    first, *later = done.stdout.splitlines()
    assert first == "[1.]" and len(later) == 2 and "Traceback" not in done.stderr
    assert all(line.startswith("DeviceLost a kernel failed with CUDA_ERROR_ILLEGAL_ADDRESS") for line in later)
