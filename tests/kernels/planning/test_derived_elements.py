"""Derived recipes on operators as array contexts generate them: gathers for the faces, and sums inside sums."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.backends.profiles import PROFILES
from loopwright.kernels.planning.derived import derive
from loopwright.kernels.planning.derived.rewriting import rewritten
from loopwright.kernels.planning.derived.structure import Structure

CELLS, NODES, SIDES, POINTS = 203, 10, 3, 4
FACE = f"((0 + f*{CELLS} + e*1) % {SIDES * CELLS}) // 1"
CPU = Device(name="AVX2", target="c", compute_units=2, vector_bytes=32, vector_registers=16)


def operator(device):
    text = f"""
    trace[t,m] = 0.0 + u[cell[t] % {CELLS}, pick[side[t] % {SIDES}, m] % {NODES}]
    out[e,i] = sum(k, (1.0 / volume[e]) * mass[i,k] * (
        sum((x,r,j), metric[x,r,e] * stiff[r,k,j] * (u[e,j] if x == 0 else v[e,j]))
        - sum((f,l), lift[k,f,l] * area[{FACE}] * (0.0 + 0.0 + (
            1.0*trace[other[{FACE}], l] - 2.0*trace[other[{FACE}], {POINTS - 1} - l] if inside[{FACE}] else 0)))))
    """
    lengths = {"t": SIDES * CELLS, "e": CELLS, "f": SIDES, "x": 2, "r": 2, "m": POINTS, "l": POINTS}
    loops = [f"{{[{name}]: 0<={name}<{length}}}" for name, length in (lengths | dict.fromkeys("ikj", NODES)).items()]
    data = [lp.GlobalArg(name, values.dtype, values.shape) for name, values in arguments().items()]
    data += [lp.GlobalArg("out", "f8", (CELLS, NODES))]
    data += [lp.TemporaryVariable("trace", "f8", (SIDES * CELLS, POINTS), lp.AddressSpace.GLOBAL)]
    first, second = text.replace("\n        ", " ").strip().split("\n")
    return lw.Schedule(lp.make_kernel(loops, [first, second], data, lang_version=(2018, 2)), device=device)


def arguments():
    rng, faces = np.random.default_rng(0), SIDES * CELLS
    shapes = {"u": (CELLS, NODES), "v": (CELLS, NODES), "volume": CELLS, "area": faces, "metric": (2, 2, CELLS)}
    shapes |= {"mass": (NODES, NODES), "stiff": (2, NODES, NODES), "lift": (NODES, SIDES, POINTS)}
    inside = rng.integers(0, 2, faces, np.int8)
    return {name: 1 + rng.random(shape) for name, shape in shapes.items()} | {
        "cell": rng.integers(-CELLS, CELLS, faces, np.int32),
        "side": rng.integers(0, SIDES, faces, np.int8),
        "pick": rng.integers(-NODES, NODES, (SIDES, POINTS)),
        "inside": inside,
        "other": np.where(inside, rng.permutation(faces), 2**31 - 1).astype(np.int32),
    }


def expected(u, v, volume, area, metric, mass, stiff, lift, cell, side, pick, inside, other):
    trace = u[cell[:, None], pick[side]][other * inside]
    flux = (area * inside)[:, None] * (trace - 2 * trace[:, ::-1])
    weak = np.einsum("xre,rkj,xej->ek", metric, stiff, [u, v])
    return {"out": (weak - np.einsum("kfl,fel->ek", lift, flux.reshape(SIDES, CELLS, -1))) @ mass.T / volume[:, None]}


def first_plans(s):
    return [recipe.schedule(s, **recipe.starts(s)[0]) for recipe in derive(s)[:-1]]


def test_no_sum_or_gather_is_left_for_an_outer_loop_to_repeat():
    plain = operator(CPU)
    s = rewritten(plain)
    assert [step.name for step in s.steps] == ["simplify", "hoist", "share"]
    before, after = (sum(nest.work for nest in Structure(each._started()).nests) for each in (plain, s))
    assert after < before / 20
    assert rewritten(s).steps == s.steps


def test_a_factor_for_each_result_leaves_the_sum():
    text = "y[e,i] = sum(k, (1 / area[e,i]) * mass[i,k] * u[e,k])"
    s = rewritten(schedule("{[e,i,k]: 0<=e<n and 0<=i,k<10}", text, {"y,area,u": "n,10", "mass": "10,10"}))
    assert "[k], mass[i, k]*u[e, k])" in str(s._flat.instructions[0].expression)


def test_the_first_plans_for_a_cpu_are_right(device):
    plans = first_plans(operator(CPU))
    assert all("share(" in plan.to_python() for plan in plans)
    assert any(all(f'pack("{name}"' in plan.to_python() for name in ("mass", "stiff", "lift")) for plan in plans)
    for plan in plans[:2]:
        agrees(plan, device, (arguments(), expected(**arguments())))


def test_the_first_plan_for_a_gpu_is_right(device):
    plan = first_plans(operator(PROFILES["sm_80"]))[0]
    assert "share(" in plan.to_python()
    assert "threadIdx" in plan.code("cuda")
    agrees(plan, device, (arguments(), expected(**arguments())))


def test_lanes_can_take_an_element_each(device):
    shapes = {"u": "n,7", "y": "n,3", "cell": ("n", np.int32), "pick": ("3", np.int64)}
    s = schedule("{[t,m]: 0<=t<n and 0<=m<3}", "y[t,m] = u[cell[t], pick[m]]", shapes)
    s = lw.Schedule(s.kernel, {"n": 100_000}, CPU)
    recipe = derive(s)[0]
    plan = recipe.schedule(s, **next(start for start in recipe.starts(s) if start["width"] > 1))
    assert "t_lane" in plan.to_python()
    u, cell, pick = numbers(11, 7), np.arange(11, dtype=np.int32)[::-1].copy(), np.array([6, 0, 2])
    agrees(plan, device, ({"u": u, "cell": cell, "pick": pick}, {"y": u[cell][:, pick]}))


@pytest.mark.parametrize(
    ("n", "second", "is_batched"), [(2000, "a[j,l]", True), (50, "a[j,l]", False), (2000, "a[l,j]", False)]
)
def test_products_are_batched_where_that_spares_a_pass_over_memory(n, second, is_batched):
    text = f"y[i] = sum(k, a[i,k]*u[k])\nz[j] = sum(l, {second}*v[l])"
    s = schedule(["{[i,k]: 0<=i,k<n}", "{[j,l]: 0<=j,l<n}"], text, {"a": "n,n", "u,v,y,z": "n"})
    assert ("batch(" in first_plans(lw.Schedule(s.kernel, {"n": n}, CPU))[0].to_python()) == is_batched
