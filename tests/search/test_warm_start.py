"""Warm starts, from a store filled by hand."""

import dataclasses
from contextlib import closing
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.search.measurement import Measurement
from loopwright.search.plan import Plan
from loopwright.search.store.database import Store
from loopwright.search.trial import Trial
from loopwright.search.warm_start import nearest_point, warm_starts

SPACE = lw.Space(wg=[16, 32, 64, 128, 256], tile=[(1, 2), (2, 2)])


def record(store, key, n, winners, name="gemm", recipe="tiled", device=None):
    store.add_task(key, name=name, sizes={"n": n}, settings={}, device=dataclasses.asdict(device or Device()))
    for place, wg in reversed(list(enumerate(winners, 1))):
        store.add_measurement(key, str(wg), "run", Measurement("ok", samples=(place,)))
        trial = Trial(recipe=recipe, params={"wg": wg, "tile": (2, 2)}, status="ok", seconds=place)
        store.add_trial(key, trial, str(wg), None)


def starts(store, budget=None):
    kernel = SimpleNamespace(callables_table={})
    schedule, problem = SimpleNamespace(kernel=kernel), SimpleNamespace(settings={})
    task = SimpleNamespace(name="gemm", sizes={"n": 1000}, problem=problem, device=Device(), schedule=schedule)
    plan = Plan([SimpleNamespace(name="tiled")], [SPACE], [], [])
    return [point.params["wg"] for point in warm_starts(task, plan, store, "this", budget)]


def test_the_nearest_sizes_come_first_then_other_devices_and_a_resumed_search_sees_the_same():
    with closing(Store(False)) as store:
        assert starts(store) == []
        record(store, "far", 10**7, [16])
        record(store, "near", 1200, [64, 32, 16])
        record(store, "other device", 1000, [256, 16], device=Device(name="another"))
        record(store, "other kernel", 1000, [128], name="dot")
        record(store, "other recipe", 1000, [128], recipe="plain")
        assert starts(store) == [64, 32, 256, 16]
        assert starts(store, budget=2) == [64]
        record(store, "this", 1000, [32])
        record(store, "later", 1001, [128])
        assert starts(store) == [64, 32, 256, 16]


@pytest.mark.parametrize(
    ("space", "stored", "point"),
    [
        (SPACE, {"wg": 48, "tile": [2, 2], "gone": 1}, {"wg": 64, "tile": (2, 2)}),
        (SPACE, {"wg": 4096}, {"wg": 256, "tile": (1, 2)}),
        (SPACE, {"wg": 32, "tile": [9, 9]}, None),
        (SPACE, {"gone": 1}, None),
        (SPACE.where(lambda wg: wg < 64), {"wg": 64, "tile": [2, 2]}, None),
        (lw.Space(depth=range(8, 10**12, 8), on=[1, True]), {"depth": 30, "on": True}, {"depth": 32, "on": True}),
    ],
)
def test_stored_parameters_move_to_the_nearest_values(space, stored, point):
    assert repr(nearest_point(space, stored)) == repr(point)
