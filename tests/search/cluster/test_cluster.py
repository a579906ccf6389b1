"""Searches on a real Dask cluster, on this machine's loopback interface."""

import dataclasses
import os
import signal

import loopy as lp
import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.search.cluster import members, node

distributed = pytest.importorskip("distributed")

GPU = Device(id="cuda:0", name="a GPU", kind="gpu", target="cuda")


@pytest.fixture
def client(request, as_default):
    # Without a dashboard, Dask still serves a health page, and by default on every interface.
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options, **request.param) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.mark.parametrize("client", [{"n_workers": 2, "threads_per_worker": 1}], indirect=True)
def test_a_worker_killed_in_mid_run_loses_no_candidate(client, tmp_path, device):
    def pose_as_a_machine(dask_worker):
        from loopwright.search.cluster import node

        node.place_of = lambda device, name=dask_worker.address: (name,)
        return os.getpid()

    workers = set(client.run(pose_as_a_machine).values())
    for nanny in client.cluster.workers.values():
        nanny.status = distributed.Status.closing_gracefully  # So that it starts no other in its place.

    @lw.recipe
    def blocks(s, *, length):
        lw.require(length != 3, "not three")
        if length == 7:
            os.abort()
        if length == 5:
            with open(tmp_path / "hosts", "a") as hosts:
                print(os.getppid(), file=hosts)
            if (tmp_path / "hosts").read_text().count("\n") == 1 and os.getppid() in workers:
                os.kill(os.getppid(), signal.SIGKILL)
                signal.pause()
        return s.split("i", max(length, 4), outer="g.0")

    arguments = [lp.GlobalArg("x,out", np.float32, shape=("n",)), lp.ValueArg("n", np.int32)]
    knl = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = 2*x[i]", arguments, lang_version=(2018, 2))
    space = lw.Space(length=[2, 3, 4, 5, 64, 7])
    options = {"sizes": {"n": 4096}, "strategy": "exhaustive", "timeout": 200, "store": tmp_path / "store"}
    result = lw.tune(knl, blocks, space, client=client, **options)

    assert [trial.params for trial in result.trials] == list(space)
    assert [trial.status for trial in result.trials] == ["ok", "rejected", "ok", "ok", "ok", "crashed"]
    assert result.trials[-1].reason == "the recipe died with SIGABRT", "the control worked"
    assert sum(trial.is_reused for trial in result.trials) == 1, "lengths 2 and 4 give the same code"
    killed, survivor, *_ = map(int, (tmp_path / "hosts").read_text().split())
    assert killed in workers and survivor != killed
    assert result.device.name == device.name and result.best.is_finalist and not result.interrupted
    assert not any(client.run(lambda: len(node._nodes)).values())


@pytest.mark.parametrize("client", [{"n_workers": 4, "threads_per_worker": 1, "processes": False}], indirect=True)
def test_each_device_gets_one_node_and_unlike_devices_none(client, monkeypatch):
    first, twin, other, unlike = sorted(client.nthreads())
    found = {
        first: (GPU, "a"),
        twin: (GPU, "a"),
        other: (GPU, "b"),
        unlike: (dataclasses.replace(GPU, driver="2"), "c"),
    }

    def describe(spec):
        if spec == "abacus":
            return None, lw.Error("no device 'abacus'.")
        device, place = found[distributed.get_worker().address]
        return node.Description(device, (place,), lw.__version__), None

    monkeypatch.setattr(node, "describe", describe)
    monkeypatch.setattr(node, "Node", lambda *arguments: None)
    monkeypatch.setattr(node, "_nodes", {})
    monkeypatch.setattr(members, "_REFRESH_SECONDS", 0)
    team = members.Members(client, "search", None)
    with pytest.warns(UserWarning, match=r"left out: its a GPU \(2, 4 units\) is unlike the search's"):
        team.start(b"", 1.0)
    assert team.device == GPU and len(team.workers) == 2 and other in team.workers

    (serving,) = {first, twin}.intersection(team.workers)
    team.dismiss(serving, "its disk is full")
    with pytest.warns(UserWarning, match="left out: its disk is full"):
        team.refresh()
    assert set(team.workers) == {first, twin, other} - {serving}

    with pytest.raises(lw.Error, match=r"no worker of the cluster can serve.*no device 'abacus'"):
        lw.tune(None, client=client.scheduler.address, device="abacus")


@pytest.mark.parametrize(("vendor", "variable"), [("NVIDIA", "CUDA_VISIBLE_DEVICES"), ("AMD", "GPU_DEVICE_ORDINAL")])
def test_where_the_driver_names_no_gpu_the_environment_tells_them_apart(monkeypatch, vendor, variable):
    def place(visible, number):
        monkeypatch.setenv(variable, visible)
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", "7,8,9"[2 * number :])
        return node.place_of(dataclasses.replace(GPU, id=f"opencl:0:{number}", vendor=vendor, target="opencl"))

    monkeypatch.setattr(node, "hardware_id", lambda device: None)
    assert place("3", 0) == place("2,3", 1) != place("2,3", 0)


def test_what_is_no_client_is_refused():
    with pytest.raises(lw.Error, match=r"client must be a blocking distributed\.Client, or an address"):
        lw.tune(None, client=4)
