import numpy as np
import portfolios
import pytest
from handmade import AXPY

from loopwright.backends.selector import busy_share, rank
from loopwright.backends.sizes import evaluate
from loopwright.search.dispatch.learning import Learner, Timings, geometric_mean


def blocks(length, found_at=0):
    program = portfolios.relaunched(AXPY, groups=(f"(n + {length - 1}) // {length}" if length else "64",))
    return portfolios.variant(program, sizes={"n": found_at})


def learner(sizes, variants, seconds, most=4):
    rows = [{"n": n} for n in sizes]
    seconds = np.column_stack([np.array(seconds, float), np.full(len(rows), np.inf)])
    return Learner(Timings(rows, [*variants, blocks(0)], seconds, 2, ["n"]), most)


@pytest.mark.parametrize(
    ("grid", "n", "share"),
    [("(n + 99) // 100", 200, 1), ("(n + 99) // 100", 90, 0.5), ("(n + 99) // 100", 120, 0.6), ("3", 9, 0.75)],
)
def test_the_busy_share_counts_idle_units_and_partial_blocks(grid, n, share):
    assert busy_share([grid], {"n": n}, 2, evaluate) == pytest.approx(share, abs=0.002)


def test_the_selector_learns_where_each_variant_wins():
    sizes = [10, 30, 100, 300, 10**5, 10**6, 10**7, 10**8]
    seconds = [[1, 3, 1.5, 4] if n < 1000 else [3, 1, 1.5, 4] for n in sizes]
    trained = learner(sizes, [blocks(0)] * 4, seconds)
    kept, selector = trained.learn()
    assert sorted(kept) == [0, 1, 4]
    assert [kept[rank(selector, {"n": n}, 2, evaluate)[0]] for n in (1, 55, 5 * 10**5, 10**9)] == [0, 0, 1, 1]
    assert trained.held_out() == [1.0] * 8
    assert trained.learn() == (kept, selector)
    assert learner(sizes, [blocks(0)] * 4, seconds, most=1).learn()[0] == [2, 4]


def test_a_variant_that_travels_beats_one_that_is_a_little_faster_at_its_own_size():
    kept, selector = learner([1000], [blocks(500), blocks(50)], [[1, 1.02]]).learn()
    assert kept[rank(selector, {"n": 1000}, 2, evaluate)[0]] == 0
    assert kept[rank(selector, {"n": 600}, 2, evaluate)[0]] == 1


def test_a_held_out_size_does_not_get_the_variant_that_was_found_at_it():
    variants = [blocks(0, found_at=n) for n in (10, 1000)]
    reached = learner([10, 1000], variants, [[1, 2], [4, 1]]).held_out()
    assert reached == [0.5, 0.25]
    assert geometric_mean(reached) == pytest.approx(0.125**0.5)
