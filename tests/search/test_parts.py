"""The search of a large program in parts."""

import os

import islpy as isl
import loopy as lp
import numpy as np
import pytest
from large_kernels import rounds, rounds_case

import loopwright as lw
from loopwright.common.errors import InputError
from loopwright.ir import reductions
from loopwright.search.regions import baselines, cutting, families, search
from loopwright.search.regions.families import families_of, is_searched_in_parts, members_of
from loopwright.transforms.step import STEPS, USER_STEPS


def chain(count):
    """Elementwise nests through temporaries, with a period of three."""
    domains = [f"{{[i{k}]: 0<=i{k}<64}}" for k in range(count)]
    names = ["x", *(f"t{k}" for k in range(count - 1)), "y"]
    lines = [f"{names[k + 1]}[i{k}] = {k % 3 + 2}*{names[k]}[i{k}] + 1 {{id=s{k}}}" for k in range(count)]
    args = [lp.TemporaryVariable(name, np.float32, (64,), address_space=lp.AddressSpace.GLOBAL) for name in names[1:-1]]
    return lp.make_kernel(domains, lines, [*args, lp.GlobalArg("x,y", np.float32, 64)], lang_version=(2018, 2))


def test_cuts_fall_before_gathers_and_keep_fusable_nests_together():
    found = families_of(members_of(lw.Schedule(rounds(6), {"n": 100})))
    expected = [[0], [1, 2, 3, 4, 5]]
    assert [family.regions for family in found] == [[(f"g{k}", f"m{k}", f"s{k}") for k in ks] for ks in expected]


def test_a_long_chain_is_cut_into_regions_that_repeat():
    members = members_of(lw.Schedule(chain(125)))
    lengths = [len(ids) for family in families_of(members) for ids in family.regions]
    assert sum(lengths) == 125
    assert max(lengths) <= cutting.MOST_STATEMENTS
    assert len(families_of(members)) < len(members) <= 5
    assert not is_searched_in_parts(lw.Schedule(chain(20)))


def test_a_kernel_past_the_limit_is_refused(native):
    knl = chain(2).default_entrypoint
    many = [knl.instructions[0].copy(id=f"s{k}") for k in range(baselines.MOST_STATEMENTS + 1)]
    with pytest.raises(InputError, match="5001 statements, and the limit for tuning is 5000"):
        lw.lookup(knl.copy(instructions=many), device=native)


def test_a_loop_around_too_many_others_is_refused(native, monkeypatch):
    monkeypatch.setattr(baselines, "MOST_LOOPS", 8)
    knl = chain(8).default_entrypoint
    inside = [insn.copy(within_inames=insn.within_inames | {"t"}) for insn in knl.instructions]
    stepped = knl.copy(domains=[*knl.domains, isl.BasicSet("{[t]: 0<=t<3}")], instructions=inside)
    with pytest.raises(InputError, match="s0 has 9 loops, and the limit for tuning is 8"):
        lw.lookup(stepped, device=native)
    with pytest.raises(lw.NotTuned):
        lw.lookup(chain(9), device=native, store=False)


def test_many_reductions_give_the_same_code_in_batches(monkeypatch):
    domains = ["{[i]: 0<=i<n}", *(f"{{[j{k}]: 0<=j{k}<=i}}" for k in range(4))]
    lines = [f"<> t{k} = {('sum', 'max')[k % 2]}(j{k % 4}, x[j{k % 4}] + t{k - 1})" for k in range(1, 5)]
    text = "\n".join(["for i", "<> t0 = x[i]", *lines, "y[i] = t4", "end"])
    knl = lp.make_kernel(domains, text, [lp.GlobalArg("x,y", np.float32, "n"), ...], lang_version=(2018, 2))
    whole = lw.Schedule(knl).code()
    monkeypatch.setattr(reductions, "_BATCH", 2)
    assert lw.Schedule(knl).code() == whole


def test_a_wrong_region_and_a_lost_planner_leave_the_rest_tuned_and_stored(native, tmp_path, monkeypatch):
    def without_the_difference(knl):
        gathers = knl.default_entrypoint.instructions
        return knl.with_kernel(knl.default_entrypoint.copy(
            instructions=[i.copy(expression=i.expression.children[0]) if i.id == "g0" else i for i in gathers]
        ))  # fmt: skip

    def spoil(s):
        return s.apply(without_the_difference)

    def wrong_or_fatal(s):
        return s.spoil() if "g0" in s._knl.id_to_insn else os._exit(1)

    monkeypatch.setattr(search, "first_plan", lw.recipe(wrong_or_fatal))
    for registry in (STEPS, USER_STEPS):
        monkeypatch.setitem(registry, "spoil", None)
    monkeypatch.setattr(lw.Schedule, "spoil", None, raising=False)
    lw.step(spoil)
    monkeypatch.setattr(families, "_MOST_NESTS", 4)
    monkeypatch.setattr(baselines, "_MOST_NESTS", 4)
    (inputs, out), knl, store = rounds_case(3, 300), rounds(3), tmp_path / "store"
    result = lw.tune(knl, inputs=inputs, device=native, store=store, budget=4, workers=1)
    assert result.baseline.source != result.baseline.schedule.code("c") == lw.Schedule(knl).code("c")
    assert "3 regions of 2 shapes. Shapes searched: 2. Candidates: 2." in result.notes[-2]
    assert result.notes[-1].startswith("The region of g1 has no first plan: died")
    first, second = result.trials
    assert (first.status, second.status) == ("wrong", "ok")
    np.testing.assert_allclose(second(**inputs)["out"], out, atol=1e-12)
    assert second.schedule.program().digest() == second.program.digest()
    assert "s.in_parts(" in second.schedule.to_python()
    found = lw.lookup(knl, inputs=inputs, device=native, store=store)
    assert found.program.digest() == result.best.program.digest()
