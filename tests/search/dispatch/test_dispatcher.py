import dataclasses
import json
import pickle
import sys

import c_programs
import numpy as np
import portfolios
import pyopencl.array as cla
import pytest
from handmade import AXPY, on

import loopwright as lw
from loopwright.backends.opencl.devices import open_queue
from loopwright.backends.portfolio import Portfolio

X = np.arange(8, dtype=np.float32)


def marked(mark, **changes):
    """A variant that shows in its result that it ran."""
    program = dataclasses.replace(AXPY, source=AXPY.source.replace("+ y[i]", f"+ y[i] + {mark}"))
    return dataclasses.replace(program, **changes)


def mark_of(dispatcher, x):
    return float(dispatcher(alpha=0, x=x, y=0 * x)["out"][0])


@pytest.fixture
def saved(device, tmp_path):
    lw.Dispatcher([portfolios.library("gemm", device)], []).save(tmp_path / "gemm.json")
    return tmp_path / "gemm.json"


@pytest.mark.devices("native", "opencl")
def test_a_loaded_dispatcher_is_right_at_every_size(saved, device):
    queue = open_queue(device) if device.target == "opencl" else None
    dispatcher = lw.Dispatcher.load(saved, queue)
    for problem in [*portfolios.cases("gemm"), lw.kernels.get("gemm", m=1, n=1, k=1)] * 2:
        portfolios.assert_right(problem, dispatcher(**problem.inputs()))
        if queue is not None:
            arrays = {name: cla.to_device(queue, value) for name, value in problem.inputs().items()}
            portfolios.assert_right(problem, {"c": dispatcher(**arrays)["c"].get()})
    assert dispatcher(a=[[1, 2]], b=[[3], [4]])["c"].tolist() == [[11]]
    assert dispatcher(a=np.ones((2, 0), "f"), b=np.ones((0, 1), "f"))["c"].tolist() == [[0], [0]]
    assert dispatcher.select(m=2, n=2, k=3000).recipe == "split"
    with pytest.raises(lw.Error, match=r"'b' has shape \(3, 1\)"):
        dispatcher(a=np.ones((2, 2), "f"), b=np.ones((3, 1), "f"))
    with pytest.raises(lw.Error, match="no size 'kk'"):
        dispatcher.select(m=2, n=2, kk=3)
    dispatcher.save(saved.with_name("again.json"))
    assert saved.with_name("again.json").read_bytes() == saved.read_bytes()
    portfolios.assert_right(problem, pickle.loads(pickle.dumps(dispatcher))(**problem.inputs()))


@pytest.mark.devices("native", "opencl")
def test_loading_needs_no_pickle_loopy_or_scikit_learn(saved, tmp_path):
    script = (
        "import sys, loopwright as lw\n"
        "sys.addaudithook(lambda event, _: event == 'pickle.find_class' and sys.exit(event))\n"
        "print(lw.Dispatcher.load('gemm.json').select(m=500, n=400, k=8).recipe)"
    )
    environment = portfolios.without(tmp_path, "loopy", "sklearn", "cloudpickle")
    assert c_programs.run(tmp_path, sys.executable, "-c", script, env=environment) == "rows\n"


@pytest.mark.devices("native", "opencl")
def test_a_variant_runs_only_where_its_assumptions_hold(device):
    programs = on(device, marked(1, assumptions=("n % 4 == 0",))), on(device, AXPY)
    dispatcher = lw.Dispatcher([portfolios.in_order(device, *programs)], [])
    assert [mark_of(dispatcher, X[:n]) for n in (8, 7, 4, 7)] == [1, 0, 1, 0]


@pytest.mark.devices("native", "opencl")
def test_on_another_device_it_warns_and_keeps_within_the_limits(device, tmp_path):
    giant = dataclasses.replace(device, name="giant", local_bytes=1 << 41, max_group_size=1 << 20)
    giant = dataclasses.replace(giant, max_group_shape=(1 << 20,) * 3, private_bytes=1 << 41)
    limits = [{"local_bytes": 1 << 40}, {"items": (1 << 20,)}, {"private_bytes": 1 << 38}]
    greedy = [portfolios.relaunched(on(device, marked(1)), **changes) for changes in limits]
    trained = lw.Dispatcher([portfolios.in_order(giant, *greedy, on(device, AXPY))], [])
    assert trained.select(n=8) is trained.variants[0]
    if device.target == "opencl":  # Its own device could run them, and that of these arrays cannot.
        assert trained(alpha=0, x=cla.to_device(open_queue(device), X), y=0 * X)["out"].get()[0] == 0

    trained.save(tmp_path / "giant.json")
    with pytest.warns(UserWarning, match=r"was tuned on giant .* will run on"):
        loaded = lw.Dispatcher.load(tmp_path / "giant.json", device)
    assert mark_of(loaded, X) == 0
    with pytest.raises(lw.Error, match=r"no variant of axpy can run on .* local memory needs"):
        lw.Dispatcher([portfolios.in_order(giant, greedy[0])], [], device)(alpha=0, x=X, y=X)
    with pytest.raises(lw.Error, match=f"holds {device.target} code, and sm_90 runs cuda"):
        lw.Dispatcher.load(tmp_path / "giant.json", "sm_90")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["version"], 2, "has format 2, and this Loopwright reads format 1"),
        (["format"], "other", "is not a saved dispatcher"),
        (["kernels"], [], "holds no kernel"),
        (["kernels", 0, "variants", 0, "program", "source"], "", "variant 0 does not match its hash"),
        (["kernels", 0, "selector", "trees", 0, 0, "then"], 0, "selector does not fit"),
        (["kernels", 0, "selector", "grids", 0], ["__import__('os')"], "is not a formula"),
        (["kernels", 0, "selector"], {}, "it lacks 'trees'"),
        (["kernels", 0, "device"], 3, "is damaged"),
    ],
)
def test_a_damaged_file_is_refused(saved, place, value, message):
    data = inner = json.loads(saved.read_text())
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    saved.write_text(json.dumps(data))
    with pytest.raises(lw.Error, match=message):
        lw.Dispatcher.load(saved)


def test_other_files(saved, device):
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes())
    assert lw.Dispatcher.load(saved).name == "gemm"
    saved.write_bytes(saved.read_bytes()[:999])
    with pytest.raises(lw.Error, match="cut short"):
        lw.Dispatcher.load(saved)
    with pytest.raises(lw.Error, match="cannot read"):
        lw.Dispatcher.load(saved.with_name("missing"))
    smuggled = portfolios.in_order(device, portfolios.relaunched(on(device, AXPY), name='x"); system("'))
    with pytest.raises(lw.Error, match="is not a name"):
        Portfolio.from_dict(smuggled.to_dict())
