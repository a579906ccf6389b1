import pytest
from made_up import kernel
from pages import Page

import loopwright as lw

SIZES = {"m": 96, "n": 8}


@lw.recipe
def grouped(s, *, wg, extra=None):
    lw.require(wg <= 64, "too wide")
    return s.split("i", wg // (extra is None), outer="g.0")


def shown(explorer):
    *_, timings, view = explorer.widget.children
    return Page(timings.value + view.value)


def test_controls_change_the_code_and_say_why_there_is_none():
    space = lw.Space(wg=[8, 16, 32, 128], extra=[None, "bug"]).where(lambda wg: wg != 32)
    explorer = lw.explore(kernel(), grouped, space, sizes=SIZES, device="sm_90")
    part, button = explorer.widget.children[1].children
    assert "for i_outer in range(12):" in shown(explorer).text
    explorer.controls["wg"].value = 16
    assert "for i_outer in range(6):" in shown(explorer).text
    part.value = "cuda"
    assert explorer.schedule.code("cuda").strip() in shown(explorer).text
    button.click()
    assert "sm_90" in Page(explorer.widget.children[2].value).text
    assert explorer.trials == []
    for wg, message in ((128, "Rejected: too wide"), (32, "not in the space")):
        explorer.controls["wg"].value = wg
        assert message in shown(explorer).text
        assert button.disabled
    explorer.controls["wg"].value, explorer.controls["extra"].value = 8, "bug"
    assert "ZeroDivisionError" in shown(explorer).text


def test_long_ranges_and_listed_points_get_controls():
    explorer = lw.explore(kernel(), grouped, lw.Space(wg=range(2, 10**9, 2)), sizes=SIZES, device="sm_90")
    explorer.controls["wg"].value = 48
    assert "for i_outer in range(2):" in shown(explorer).text
    listed = lw.explore(kernel(), grouped, [{"wg": 8}, {"wg": 16, "extra": None}], sizes=SIZES, device="sm_90")
    assert listed.params == {"wg": 8}
    with pytest.raises(lw.Error, match="one recipe, not a list"):
        lw.explore(kernel(), [grouped, grouped])


def test_the_button_checks_and_times_the_point(device):
    explorer = lw.explore(kernel(), grouped, lw.Space(wg=[8, 16]), sizes=SIZES, device=device, store=False)
    explorer.controls["wg"].value = 16
    explorer.widget.children[1].children[1].click()
    (trial,) = explorer.trials
    assert (trial.status, trial.params) == ("ok", {"wg": 16})
    assert shown(explorer).rows[1][2] == "grouped(wg=16)"
