"""`autotuned` kernels under loopy's executor interface."""

import concurrent.futures
import ctypes
import dataclasses
import fcntl
import logging
import os
import pickle
import threading

import loopy as lp
import numpy as np
import pytest
from checking import run_kernels_in_process
from loopy.tools import LoopyKeyBuilder

import loopwright as lw
from loopwright.backends.opencl import host_access
from loopwright.backends.portfolio import Portfolio, Variant
from loopwright.search import driver, rechecking
from loopwright.search.checks import oracle
from loopwright.search.checks.edge_cases import NoEdgeCases
from loopwright.search.executor import tuning
from loopwright.search.store import database, locks

cl, cla = pytest.importorskip("pyopencl"), pytest.importorskip("pyopencl.array")

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.DirectCallUncachedWarning")


def kernel(instructions, *arguments, **options):
    return lp.make_kernel("{[i]: 0<=i<n}", instructions, [*arguments, ...], lang_version=(2018, 2), **options)


GATHER = kernel(
    ["y[i] = y[i] + a*x[at[i]]", "twice[i] = 2*x[i]"],
    lp.GlobalArg("x,y", np.float64, shape="n", offset=lp.auto),
    lp.GlobalArg("at", np.int32, shape="n"),
    lp.ValueArg("a", np.float64),
    name="gather",
)
BLOCKS = lw.Schedule(GATHER).split("i", 16, outer="g.0")


def arguments(n=100):
    rng = np.random.default_rng(n)
    return {"x": rng.random(n), "y": rng.random(n), "at": rng.permutation(n).astype(np.int32), "a": 0.5}


def on_device(queue, args):
    return {name: cla.to_device(queue, value) if np.ndim(value) else value for name, value in args.items()}


def assert_right(outputs, args):
    y, twice = (each.get() if hasattr(each, "get") else each for each in outputs)
    np.testing.assert_allclose(y, args["y"] + args["a"] * args["x"][args["at"]], rtol=1e-15)
    np.testing.assert_array_equal(twice, 2 * args["x"])


@pytest.fixture(scope="module", params=["native", "queue"])
def executor(request, queue):
    return lw.autotuned(BLOCKS, device=queue if request.param == "queue" else "native").executor(queue.context)


def test_outputs_come_from_the_allocator_or_are_the_arrays_passed(executor, queue):
    asked, args = [], arguments()

    def allocator(nbytes):
        asked.append(nbytes)
        return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)

    for _ in range(2):
        given = on_device(queue, args)
        event, outputs = executor(queue, allocator=allocator, **given)
        event.wait()
        assert outputs[0] is given["y"] and outputs[1].allocator is allocator and outputs[1].queue == queue
        assert_right(outputs, args)
    assert asked == [800, 800]


@pytest.mark.parametrize("memory", ["Immediate", "SVM"])
def test_arrays_that_come_again_are_read_as_they_are_now(executor, queue, memory):
    if memory == "SVM" and not pytest.importorskip("pyopencl.characterize").has_coarse_grain_buffer_svm(queue.device):
        pytest.skip("needs shared virtual memory")
    tools = pytest.importorskip("pyopencl.tools")
    allocator = tools.SVMAllocator(queue.context, queue=queue) if memory == "SVM" else tools.ImmediateAllocator(queue)
    args = arguments()
    x, at = (cla.to_device(queue, args[name], allocator) for name in ("x", "at"))
    for turn in range(5):
        x.set(args["x"] + turn)
        _, outputs = executor(queue, allocator=allocator, x=x, at=at, a=0.5, y=cla.to_device(queue, args["y"]))
        assert_right(outputs, args | {"x": args["x"] + turn})


def test_a_buffer_that_the_user_has_dropped_is_let_go(queue):
    access, parent = host_access.HostAccess(queue), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4096)
    for turn in range(4):
        data = parent.get_sub_region(0, 1024) if turn == 0 else None  # It holds its parent for as long as it lives.
        array = cla.Array(queue, (1024 if turn == 0 else 5 << 20,), np.uint8, data=data)
        for value in (1, 2):
            access.run({"a": array}, ["a"], lambda starts, value=value: ctypes.memset(starts["a"], value, 1024)).wait()
            assert array.get()[1023] == value
    assert parent.reference_count == 1


def test_views_and_arrays_with_no_queue(executor, queue):
    args = arguments()
    shifted = {name: cla.to_device(queue, np.pad(args[name], (3, 2)))[3:-2] for name in ("x", "y", "at")}
    _, outputs = executor(queue, a=0.5, **shifted | {"x": shifted["x"].with_queue(None)})
    assert_right(outputs, args)


@pytest.mark.parametrize(
    ("are_numpy", "out_host", "kinds"),
    [
        ("x y at", None, [np.ndarray, np.ndarray]),
        ("x y at", False, [np.ndarray, cla.Array]),
        ("x", None, [cla.Array, cla.Array]),
        ("y", None, [np.ndarray, cla.Array]),
        ("", True, [np.ndarray, np.ndarray]),
    ],
)
def test_numpy_arrays_come_and_go_as_under_loopy(executor, queue, are_numpy, out_host, kinds):
    args = arguments()
    given = on_device(queue, args) | {name: args[name].copy() for name in are_numpy.split()}
    event, outputs = executor(queue, out_host=out_host, **given)
    event.wait()
    assert [type(each) for each in outputs] == kinds
    assert_right(outputs, args)


def test_a_call_returns_before_the_events_that_it_waits_for(executor, queue, monkeypatch):
    monkeypatch.setattr(host_access, "_PATIENCE", 0.01)
    args, other = arguments(), cl.CommandQueue(queue.context)
    given, gate = on_device(queue, args | {"x": np.zeros(100)}), cl.UserEvent(queue.context)
    late = cla.to_device(other, args["x"])
    executor(queue, **on_device(queue, args))[0].wait()
    filled = cl.enqueue_copy(other, given["x"].data, late.data, wait_for=[gate])
    try:
        event, outputs = executor(queue, wait_for=[filled], **given)
        assert event.command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    event.wait()
    assert_right(outputs, args)


def test_mistakes_in_a_call_are_named(executor, queue):
    args = on_device(queue, arguments())
    with pytest.raises(lp.LoopyError, match="missing required array input arguments: at"):
        executor(queue, x=args["x"], y=args["y"], a=1)
    with pytest.raises(lw.Error, match="'x' has dtype float32"):
        executor(queue, **args | {"x": cla.to_device(queue, np.ones(100, np.float32))})
    with pytest.raises(lw.Error, match="must be a pyopencl queue, not a Context"):
        executor(queue.context, **args)


def test_parts_and_types_follow_the_call(queue):
    knl = lp.tag_array_axes(kernel(["out[0,i] = x[1,i]", "out[1,i] = 3*x[0,i]"]), "x,out", "sep,c")
    executor = lw.autotuned(lw.Schedule(lp.set_options(knl, return_dict=True))).executor(queue.context)
    for dtype in (np.float32, np.int64):
        x = np.empty(2, object)
        x[0], x[1] = (cla.to_device(queue, np.arange(5, dtype=dtype) + shift) for shift in (0, 10))
        _, outputs = executor(queue, x=x)
        assert {name: (each.dtype, each.get()[1]) for name, each in outputs.items()} == {
            "out_s0": (dtype, 11),
            "out_s1": (dtype, 3),
        }


def test_a_unit_hashes_compares_and_pickles_with_its_options():
    recipe = lw.recipe(lambda s: s)
    units = [
        GATHER,
        lw.autotuned(GATHER),
        lw.autotuned(GATHER, budget=3),
        lw.autotuned(GATHER, recipe=recipe),
        lw.autotuned(lw.Schedule(GATHER)),
        lw.autotuned(BLOCKS),
    ]
    assert len(set(units)) == len(set(map(LoopyKeyBuilder(), units))) == len(units)
    assert lw.autotuned(GATHER, budget=3) == units[2] == lw.autotuned(units[1], budget=3)
    for unit in units:
        again = pickle.loads(pickle.dumps(unit))
        assert again == unit and hash(again) == hash(unit) and isinstance(again.target, lp.PyOpenCLTarget)
    assert lp.generate_code_v2(units[1]).device_code() == lp.generate_code_v2(GATHER).device_code()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ("gemm", {}, "takes a loopy kernel, a Schedule"),
        (GATHER, {"bugdet": 3}, "Did you mean 'budget'"),
        (GATHER, {"budget": 0}, "budget must be"),
        (GATHER, {"strategy": "best"}, "no strategy name 'best'"),
        (GATHER, {"store": 3}, "store must be"),
        (GATHER, {"inputs": {}}, "those of the kernel's first call"),
        (BLOCKS, {"budget": 3}, "runs as it is"),
    ],
)
def test_mistakes_in_the_options_show_at_once(x, options, message):
    with pytest.raises(lw.Error, match=message):
        lw.autotuned(x, **options)


def test_code_that_was_given_cannot_be_transformed_afterwards():
    unit = lw.autotuned(lw.Schedule(GATHER))
    lp.set_options(unit, return_dict=True).executor()
    with pytest.raises(lw.Error, match="was transformed after"):
        lp.fix_parameters(unit, a=2.0).executor()


def no_search(*args, **options):
    raise AssertionError("it searched")


def test_a_cheap_kernel_gets_its_first_plan_once(queue, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "tune", no_search)
    monkeypatch.setattr(tuning, "_CALLS_TO_REPAY", 1)  # However busy the machine is.
    store, args = tmp_path / "store", arguments()
    unit = lp.set_options(lw.autotuned(GATHER, store=store), return_dict=True)
    given = on_device(queue, args)
    assert_right(unit(queue, **given)[1].values(), args)
    np.testing.assert_array_equal(given["x"].get(), args["x"])
    winner = lw.lookup(GATHER, inputs=args, device=queue, store=store)
    assert winner.recipe != "untransformed"
    for given in (on_device(queue, args), arguments()):
        outputs = winner(**given)
        assert type(outputs["twice"]) is type(given["x"])
        assert_right((outputs["y"], outputs["twice"]), args)

    monkeypatch.setattr(tuning, "first_plan", no_search)
    assert_right(unit(queue, **on_device(queue, arguments(37)))[1].values(), arguments(37))
    assert_right(pickle.loads(pickle.dumps(unit))(queue, **on_device(queue, args))[1].values(), args)
    with pytest.raises(AssertionError, match="it searched"):
        unit(queue, **on_device(queue, arguments(5000)))

    monkeypatch.setattr(database, "FOR_CALL", "as if `tune` had stored it")
    if winner.program.target == "c":
        with pytest.raises(lw.NotTuned, match="There is one on"):
            lw.lookup(GATHER, inputs=args, device=queue, store=store)


def test_a_first_plan_that_is_wrong_does_not_run_even_where_the_first_call_hides_that(native, monkeypatch):
    run_kernels_in_process(monkeypatch)
    knl = kernel("out[i] = x[i]/(2 + w[i]*w[i])", lp.GlobalArg("x,w", np.float64, shape=3000))
    knl = lp.fix_parameters(knl, n=3000).copy(target=lp.ExecutableCTarget())
    wrong = lw.Schedule(lp.add_dtypes(kernel("out[i] = x[i]/2 + 0*w[i]"), {"x,w": np.float64})).fix(n=3000)
    plan = Variant(program=wrong.program("c"), recipe="wrong", params={}, sizes={})
    monkeypatch.setattr("loopwright.search.executor.first_plan._planned", lambda *_: [plan])
    monkeypatch.setattr(tuning, "_CALLS_TO_REPAY", 1)
    executor, x = lw.autotuned(knl, store=False).executor(), np.arange(3000.0)
    executor(x=x, w=np.zeros(3000))
    event, (out,) = executor(x=x, w=np.ones(3000))
    assert event is None
    np.testing.assert_allclose(out, x / 3, rtol=1e-15)


def test_a_plan_that_a_busy_machine_slows_starts_no_search_and_the_log_tells_all(native, monkeypatch, caplog):
    def held_up(task, measurer, variant):
        found = checked(task, measurer, variant)
        return found if variant.recipe == "untransformed" else dataclasses.replace(found, samples=(100.0,))

    checked = rechecking._checked
    run_kernels_in_process(monkeypatch)
    monkeypatch.setattr(rechecking, "_checked", held_up)
    monkeypatch.setattr(driver, "tune", no_search)
    monkeypatch.setattr(tuning, "_CALLS_TO_REPAY", 1)
    monkeypatch.setattr(oracle, "edge_cases", lambda *_: NoEdgeCases())
    caplog.set_level(logging.INFO, "loopwright")
    args = arguments()
    assert_right(lw.autotuned(GATHER, store=False).executor()(**args | {"y": args["y"].copy()})[1], args)
    first, _, skipped, passed_over = (record for record in caplog.records if record.name == "loopwright")
    assert first.message.startswith("gather: untransformed") and first.message.endswith("with no search.")
    assert (skipped.levelno, skipped.message) == (logging.WARNING, f"gather: {NoEdgeCases().notes[0]}")
    assert passed_over.levelno == logging.INFO and "slower than the untransformed kernel" in passed_over.message


def test_what_cannot_be_tuned_runs_under_loopy(queue, monkeypatch):
    run_kernels_in_process(monkeypatch)
    executor = lw.autotuned(kernel("out[i] = log(-x[i])"), store=False, device="native").executor(queue.context)
    assert executor(queue, x=cla.empty(queue, 0, np.float32))[1][0].shape == (0,)
    with pytest.warns(UserWarning, match="runs under loopy, untuned: .*every output is NaN"):
        _, (out,) = executor(queue, x=np.arange(1, 5, dtype=np.float32))
    assert np.isnan(out).all()


def test_a_dispatcher_runs_as_it_is(native, queue):
    variant = Variant(program=BLOCKS.program("c"), recipe="blocks", params={}, sizes={"n": 100})
    unit = pickle.loads(pickle.dumps(lw.autotuned(lw.Dispatcher([Portfolio.of_one("gather", native, variant)], []))))
    for n in (100, 7):
        assert_right(unit(queue, **on_device(queue, arguments(n)))[1], arguments(n))


ADD = kernel("y[i] = y[i] + x[i]")


def add_as_a_new_process(store, progress=None):
    options = {"recipe": lw.recipe(lambda s: s.split("i", 8)), "reference": lambda x, y: x + y, "workers": 1}
    x, y = np.arange(50.0), np.ones(50)
    lw.autotuned(ADD, store=store, progress=progress, **options).executor()(x=x, y=y)
    np.testing.assert_array_equal(y, x + 1)


def test_of_ranks_that_share_a_store_one_searches_and_goes_on_after_ctrl_c(native, queue, tmp_path, monkeypatch):
    def interrupt(progress):
        raise KeyboardInterrupt

    run_kernels_in_process(monkeypatch)
    store, others, arrived = tmp_path / "store", [], threading.Event()
    with pytest.raises(KeyboardInterrupt):
        add_as_a_new_process(store, interrupt)
    inputs = {"x": np.arange(50.0), "y": np.ones(50)}
    assert lw.lookup(ADD, inputs=inputs, device=native, store=store).recipe == "untransformed"

    def let_another_come(progress):
        if not others:
            monkeypatch.setattr(driver, "tune", no_search)
            monkeypatch.setattr(tuning, "turn_to_search", lambda *at: arrived.set() or locks.turn_to_search(*at))
            others.append(threads.submit(add_as_a_new_process, store))
            others[0].add_done_callback(lambda _: arrived.set())
            arrived.wait()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        add_as_a_new_process(store, let_another_come)
    (other,) = others
    other.result()
    assert os.listdir(tmp_path) == ["store"]

    winner, y = lw.lookup(ADD, inputs=inputs, device=native, store=store), cla.to_device(queue, inputs["y"])
    assert lw.autotuned(winner)(queue, x=inputs["x"], y=y)[1][0] is y
    np.testing.assert_array_equal(y.get(), inputs["x"] + 1)


def test_a_turn_is_not_taken_on_a_lock_that_has_been_replaced(tmp_path, monkeypatch):
    locked, flock = [], fcntl.flock

    def after_a_newcomer(file, how):
        if not locked:
            os.unlink(file.name)
            open(file.name, "x").close()
        flock(file, how)
        locked.append(file.name)

    monkeypatch.setattr(fcntl, "flock", after_a_newcomer)
    with locks.turn_to_search(tmp_path / "store", "subject"), open(locked[0]) as file, pytest.raises(BlockingIOError):
        flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
