"""Winners and dispatchers are checked again, as for a driver found faulty, on a device that any machine has."""

import dataclasses
from contextlib import closing

import loopy as lp
import numpy as np

import loopwright as lw
from loopwright.backends.portfolio import Portfolio, Variant
from loopwright.search.dispatch.rechecking import _first_fault
from loopwright.search.rechecking import first_right
from loopwright.search.store.archive import Archive
from loopwright.search.task import make_task


def scaling(factor):
    knl = lp.make_kernel("{[i]: 0<=i<n}", f"out[i] = {factor}*x[i]", lang_version=(2018, 2))
    return lp.add_dtypes(knl, {"x": np.float32})


def test_a_stored_winner_is_ranked_again_only_if_it_is_right(native, tmp_path):
    lw.tune(scaling(2), lambda knl: knl, sizes={"n": 64}, budget=1, device=native, store=tmp_path / "store")
    with closing(Archive(tmp_path / "store")) as archive:
        (old,) = archive.tuned()
        new, variant = first_right(
            make_task(scaling(2), {"n": 99}, None, None, native), [archive.variant(old)], archive
        )
        assert new.sizes == {"n": 99} and new.winner["program"] == old.winner["program"] == variant.program.digest()
        assert new.winner.keys() == old.winner.keys() and new.winner["runs"] > 0
        assert "values are wrong" in first_right(
            make_task(scaling(3), {"n": 99}, None, None, native), [archive.variant(old)], archive
        )
        assert sum(tuned.winner is not None for tuned in archive.tuned()) == 2


def test_a_variant_is_compared_with_trusted_code(native):
    right, wrong = (
        Variant(program=lw.Schedule(scaling(factor)).program("c"), recipe="r", params={}, sizes={"n": 999})
        for factor in (2, 3)
    )
    trusted = dataclasses.replace(right, recipe="untransformed")
    portfolio = Portfolio(name="scaling", device=native, variants=(right, wrong, trusted), selector={})
    assert _first_fault(portfolio, [right], native) == ""
    assert _first_fault(portfolio, [right, wrong], native).endswith("(67 of 67 values are wrong)")
