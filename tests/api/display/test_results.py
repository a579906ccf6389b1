"""A Result as HTML, as a table and as pictures."""

import math
import subprocess
import sys

import made_up
import numpy as np
import pytest
from made_up import result, trial
from pages import Page

import loopwright as lw
from loopwright.search.trial import BASELINE


@pytest.fixture(autouse=True)
def _roofline(monkeypatch):
    made_up.knows_roofline(monkeypatch)


@pytest.fixture
def searched():
    trials = [
        trial(8, wg=64, rows=1),
        trial(reason="needs 70000 bytes, the limit is 65536", wg=128, rows=2),
        trial(2, wg=8, rows=1),
        trial(2.02, wg=8, rows=2),
        trial(reason="needs 90000 bytes, the limit is 65536", wg=64, rows=1.0),
        trial(reason="y[3] is 5, not 6", status="wrong", wg=128, rows=1),
        trial(20, recipe="other", depth=3),
    ]
    return result(trials, ties=(trials[3],))


def test_a_result_shows_its_ranking_failures_and_line(searched):
    page = Page(searched)
    assert "Winner: 2.00 ms, 50.0 GFLOP/s, 50% of the arithmetic limit, 20.0 times as fast as" in page.text
    assert page.rows[:3] == [
        ["rank", "time", "spread", "GFLOP/s", "speed-up", "roofline", "speed", "candidate"],
        ["1", "2.00 ms", "2.5%", "50.0", "20.0x", "50%", "", "tiled(wg=8, rows=1)"],
        ["=2", "2.02 ms", "2.5%", "49.5", "19.8x", "50%", "", "tiled(wg=8, rows=2)"],
    ]
    assert page.rows[-2:] == [
        ["2", "rejected", "needs 70000 bytes, the limit is 65536", "tiled(wg=128, rows=2)"],
        ["1", "wrong", "y[3] is 5, not 6", "tiled(wg=128, rows=1)"],
    ]
    assert "knl = tiled(knl, wg=8, rows=1)\n" in page.text


def test_what_is_unknown_is_left_out():
    cut = trial(recipe=BASELINE, status="timeout", reason="still running after 3 s")
    page = Page(result([trial(0.05, wg=8)], baseline=cut, flops=None, bytes=None, metric=None, interrupted=True))
    assert page.rows[0] == ["rank", "time", "spread", "speed", "candidate"]
    assert "The best so far: 50.0 µs." in page.text
    assert "The untransformed kernel has no time (timeout): still running after 3 s" in page.text
    assert "Nothing beat the untransformed kernel: 40.0 ms" in Page(result([])).text


def test_two_thousand_trials_make_a_short_page_that_counts_every_failure():
    large = result(made_up.many_trials(2000))
    page = Page(large)
    assert len(page.rows) < 70
    assert len(page.text) < 15_000
    start = page.rows.index(["count", "status", "reason", "such as"]) + 1
    assert sum(int(row[0]) for row in page.rows[start:]) == sum(large.failures.values())


def test_the_dataframe_has_a_row_for_each_trial(searched):
    frame = searched.to_dataframe()
    assert list(frame.recipe) == [BASELINE, *["tiled"] * 6, "other"]
    assert list(frame.wg.dropna()) == [64, 128, 8, 8, 64, 128]
    np.testing.assert_allclose(frame.speedup, [1, 5, np.nan, 20, 40 / 2.02, np.nan, np.nan, 2])
    assert (frame.seconds.idxmin(), frame.is_best.idxmax(), frame.is_tied.idxmax()) == (3, 3, 4)


def test_a_parameter_never_hides_a_column():
    frame = result([trial(2, seconds=7, param_seconds=8, tile=(2, 4))]).to_dataframe()
    assert (frame.seconds[1], frame.param_seconds[1], frame.param_param_seconds[1]) == (0.002, 8, 7)
    assert frame.tile[1] == (2, 4)


def marks(ax):
    return [collection.get_offsets().tolist() for collection in ax.collections]


def test_progress_plots_the_best_so_far_and_the_failures(searched):
    (ax,) = lw.plot.progress(searched).axes
    assert ax.get_ylabel() == "time (ms)"
    assert list(ax.lines[0].get_ydata()) == [8, 8, 2, 2, 2, 2, 2]
    assert [[x for x, _ in group] for group in marks(ax)] == [[1, 3, 4], [7], [2, 5, 6]]


def test_a_heat_map_has_the_best_of_each_cell_and_marks_failures():
    trials = [trial(8, wg=64, rows=1, pad=0), trial(4, wg=64, rows=1, pad=1), trial(wg=64, rows=1, pad=2)]
    trials += [trial(2, wg=8, rows=2, pad=0), trial(wg=128, rows=2, pad=0)]
    ax = lw.plot.heat_map(result(trials), "wg", "rows").axes[0]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["8", "64", "128"]
    assert ax.collections[0].get_array().tolist() == [[None, 50, None], [100, None, None]]
    assert {text.get_position(): text.get_text() for text in ax.texts} == {(1, 0): "4.00", (0, 1): "2.00"}
    assert marks(ax)[1:] == [[[2, 1]], [[1.33, 0.33]]]


def test_effects_put_the_parameter_that_matters_first():
    space = lw.Space(idle=range(9), wg=[8, 16, 32], fixed=[1])
    found = lw.minimize(lambda idle, wg, fixed: math.inf if idle == 3 else wg, space, strategy="exhaustive")
    first, second = lw.plot.effects(found).axes
    assert (first.get_xlabel(), second.get_xlabel()) == ("wg", "idle")
    assert [segment[0, 1] for segment in first.collections[1].get_segments()] == [100, 50, 25]
    assert [round(x) for x, _ in marks(second)[2]] == [3, 3, 3]


def test_the_roofline_places_the_winner_under_its_roof(searched):
    (ax,) = lw.plot.roofline(searched).axes
    np.testing.assert_allclose(ax.lines[0].get_xydata()[1], [10, 100])
    np.testing.assert_allclose(ax.lines[1].get_xydata()[1], [2, 100])
    np.testing.assert_allclose(marks(ax)[1:3], [[[50, 2.5]], [[50, 50]]])


@pytest.mark.parametrize("heights", [(10, 100, 10, 100), (5, 5, 5, 5)])
def test_a_dispatchers_map_changes_colour_where_its_choice_does(heights):
    dispatcher = made_up.dispatcher(heights=heights)
    (ax,) = lw.plot.choices(dispatcher).axes
    edges, colours = ax.collections[0].get_coordinates()[0, :, 0], ax.collections[0].get_array()[0]
    (change,) = np.flatnonzero(np.diff(colours, axis=0).any(axis=1))
    assert edges[change] < 1000 < edges[change + 2]
    assert ax.get_ylabel() == ("n" if heights[0] == 10 else "best time (µs)")
    assert Page(dispatcher).rows[-1] == ["30000", str(heights[-1]), "1", "30.0 ms", "90%", "80%"]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda r: lw.plot.heat_map(r, "wg", "row"), "no parameter 'row'. The parameters are rows, wg"),
        (lambda r: lw.plot.heat_map(r, recipe="other"), "needs two different parameters"),
        (lambda r: lw.plot.effects(r, recipe="tile"), "no recipe 'tile'"),
        (lambda r: lw.plot.progress(r.best), "expected the result of lw.tune or lw.minimize, not Trial"),
        (lambda r: lw.plot.progress(result([])), "no candidate was tried"),
        (lambda r: lw.plot.roofline(result([], flops=None)), "needs the counts of flops and bytes"),
        (lambda r: lw.plot.roofline(r, result([], dtype="float64")), "one device and one dtype"),
        (lambda r: lw.plot.choices(r), "expected a dispatcher"),
        (lambda r: lw.plot.choices(made_up.dispatcher(), "k"), "no size 'k'"),
    ],
)
def test_mistakes_are_named(searched, draw, message):
    with pytest.raises(lw.Error, match=message):
        draw(searched)


def test_a_missing_library_names_the_extra(searched, monkeypatch, tmp_path):
    for module in ("pandas", "ipywidgets", "matplotlib.figure", "matplotlib.style"):
        monkeypatch.setitem(sys.modules, module, None)
    for use in (searched.to_dataframe, lambda: lw.plot.progress(searched), lambda: lw.explore(made_up.kernel())):
        with pytest.raises(lw.Error, match=r"this needs (pandas|matplotlib|ipywidgets).*pip install"):
            use()
    lw.report(tmp_path / "r.html", searched)
    assert "There are no pictures: this needs matplotlib" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_the_extras_load_only_when_used():
    code = "import sys, loopwright as lw; lw.plot, lw.explore, lw.report; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "loopwright.display.plot" in loaded
    assert not {"matplotlib", "pandas", "ipywidgets", "IPython"}.intersection(loaded)
