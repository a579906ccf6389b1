"""The search of a large program in parts."""

import loopy as lp
import numpy as np
import pytest
from large_kernels import rounds, rounds_case

import loopwright as lw
from loopwright.common.errors import InputError
from loopwright.search.regions import baselines, cutting
from loopwright.search.regions.families import families_of, is_searched_in_parts, members_of


def chain(count):
    """Elementwise nests through temporaries, with a period of three."""
    domains = [f"{{[i{k}]: 0<=i{k}<64}}" for k in range(count)]
    names = ["x", *(f"t{k}" for k in range(count - 1)), "y"]
    lines = [f"{names[k + 1]}[i{k}] = {k % 3 + 2}*{names[k]}[i{k}] + 1 {{id=s{k}}}" for k in range(count)]
    args = [lp.TemporaryVariable(name, np.float32, (64,), address_space=lp.AddressSpace.GLOBAL) for name in names[1:-1]]
    return lp.make_kernel(domains, lines, [*args, lp.GlobalArg("x,y", np.float32, 64)], lang_version=(2018, 2))


def test_cuts_fall_before_gathers_and_keep_fusable_nests_together():
    families = families_of(members_of(lw.Schedule(rounds(6), {"n": 100})))
    expected = [[0], [1, 2, 3, 4, 5]]
    assert [family.regions for family in families] == [[(f"g{k}", f"m{k}", f"s{k}") for k in ks] for ks in expected]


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


def test_a_program_is_tuned_in_parts_and_found_again(native, tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "_MOST_NESTS", 16)
    (inputs, out), knl, store = rounds_case(6, 30_000), rounds(6), tmp_path / "store"
    result = lw.tune(knl, inputs=inputs, device=native, store=store, budget=4, workers=1)
    assert len(result.baseline.program.functions) == 2
    assert "6 regions of 2 shapes. On 1 shapes, 2 candidates were tried" in result.notes[-1]
    assert {trial.status for trial in result.trials} == {"ok"}
    last = result.trials[-1]
    np.testing.assert_allclose(last(**inputs)["out"], out, atol=1e-12)
    assert last.schedule.program().digest() == last.program.digest()
    assert "s.in_parts(" in last.schedule.to_python()
    found = lw.lookup(knl, inputs=inputs, device=native, store=store)
    assert found.program.digest() == result.best.program.digest()
