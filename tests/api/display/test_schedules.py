import textwrap

import loopy as lp
import numpy as np
import pytest
from made_up import kernel, trial
from pages import Page

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.display import listings
from loopwright.display.nests import loop_nest


@pytest.fixture(scope="module")
def plain():
    return lw.Schedule(kernel(), sizes={"m": 1000, "n": 8}, device=Device(name="small CPU", local_bytes=1024))


@pytest.fixture(scope="module")
def staged(plain):
    return plain.split("i", 64, outer="g.0", inner="l.0").split("j", 4)


def made(domain, statements):
    return lp.make_kernel(domain, statements, lang_version=(2018, 2))


def test_a_schedule_shows_its_steps_with_their_changes_and_both_sources(staged):
    text = Page(staged).text
    assert "rows m=1000 n=8 on small CPU" in text
    first, second = text.partition("Loops")[0].split('split("j", 4)')
    assert 'split("i", 64, outer="g.0", inner="l.0")' in first
    assert any(line.startswith("+") and "get_group_id" in line for line in first.splitlines())
    assert "get_group_id" not in "".join(line for line in second.splitlines() if line.startswith(("+", "-")))
    assert staged.code("opencl").strip() in text
    assert staged.code("cuda").strip() in text


def test_the_loop_nest_has_bounds_tags_and_a_copy_for_each_lane(plain):
    tiled = plain.split("i", 48, outer="g.0").split("i_inner", 4, names="row,lane").vectorize("lane")
    assert loop_nest(tiled) == textwrap.dedent("""\
        for i_outer in range(21):  # g.0: work-groups
          for row in range(min(12, 250 - 12*i_outer)):
            for lane in range(4):  # vec: vector lanes
              acc_j[lane] = 0.0
            for j in range(8):
              for lane in range(4):  # vec: vector lanes
                acc_j[lane] = acc_j[lane] + a[lane + row*4 + i_outer*48, j]*x[j]
            for lane in range(4):  # vec: vector lanes
              y[lane + row*4 + i_outer*48] = acc_j[lane]""")


def test_the_loop_nest_keeps_a_triangle_and_a_condition():
    knl = made("{[i,j]: 1<=i<n and 0<=j<=i}", "if a[i,j] > 0\n b[i,j] = a[i,j] - 1\n end")
    lines = loop_nest(lw.Schedule(knl)).splitlines()
    assert lines[:2] == ["for i in range(1, n):", "  for j in range(i + 1):"]
    assert lines[2:] == ["    if a[i, j] > 0:", "      b[i, j] = a[i, j] - 1"]


def test_the_loop_nest_shows_local_memory_and_its_barrier(plain):
    lines = loop_nest(plain.fix(n=8).split("i", 64, outer="g.0", inner="l.0").prefetch("x", "j", name="near"))
    assert lines.startswith("near = local[8]\n")
    assert lines.index("near[") < lines.index("barrier()") < lines.rindex("near[j]")


def test_launches_stand_beside_the_limits(staged):
    rows = {row[0]: row[1:3] for row in Page(lw.show(staged, "launches")).rows}
    assert rows["work-groups"] == ["16", ""]
    assert rows["items in a group"] == ["64", "1,024"]
    assert rows["global memory"] == ["35.19 KiB", "8 GiB"]
    page = Page(lw.show(staged.prefetch("a", "i_inner,j_inner", pad=4), "launches"))
    assert ["local memory", "2 KiB", "1 KiB", ""] in page.rows
    assert "It cannot run on small CPU: local memory needs 2048 bytes, the limit is 1024." in page.text


def test_a_gpu_profile_adds_the_compilers_report():
    pytest.importorskip("cuda.bindings")
    s = lw.Schedule(kernel(), sizes={"m": 1000, "n": 8}, device="sm_90").split("i", 128, outer="g.0", inner="l.0")
    rows = {row[0]: row[1:3] for row in Page(lw.show(s, "launches")).rows}
    assert 4 < int(rows["registers of a thread"][0]) <= 64
    assert rows["resident threads"][1] == "2,048"


def test_a_kernel_with_no_dtypes_or_sizes_shows_what_it_can():
    s = lw.Schedule(made("{[i]: 0<=i<n}", "y[i] = 2*x[i]")).split("i", 4, outer="g.0")
    text = Page(s).text
    assert "for i_outer in range((n + 3) // 4):  # g.0: work-groups" in text
    assert "no dtype for x" in text
    typed = Page(s.with_dtypes({"x": np.float32}))
    assert "no dtype" not in typed.text
    assert "n" in typed.rows[1][1]


def test_a_step_that_cannot_be_repeated_does_not_hide_the_rest(plain):
    once = iter([4])
    text = Page(plain.apply(lambda knl: lp.split_iname(knl, "i", next(once))).tag(i_outer="g.0")).text
    assert "apply cannot be repeated" in text
    assert "for i_outer in range(250)" in text


def test_two_schedules_are_level_and_marked_where_they_differ(plain, staged):
    text = Page(lw.compare(plain.split("i", 64, outer="g.0", inner="l.0"), staged, "steps")).text
    step = '  split("i", 64, outer="g.0", inner="l.0")'
    assert text.splitlines()[2:] == [step, " ", step, '+ split("j", 4)']


def test_a_change_ignores_indentation_and_long_listings_are_cut():
    html, extent = listings.change("a;\nb;\nc;", "if (x) {\n  a;\n  b;\n}", "opencl")
    assert extent == "+2 -1 lines"
    assert Page(html).text.splitlines() == ["+ if (x) {", "    a;", "    b;", "- c;", "+ }"]
    assert Page(listings.listing("x;\n" * 1000, "cuda")).text.endswith("x;\nAnd 600 more lines.\n")


def test_mistakes_are_named(plain):
    with pytest.raises(lw.Error, match=r"no part 'loop'.*Did you mean 'loops'"):
        lw.show(plain, "loop")
    with pytest.raises(lw.Error, match=r"expected a loopy kernel.*not str"):
        lw.compare(plain, "loops")
    with pytest.raises(lw.Error, match=r"tiled\(wg=8\) has no schedule: too wide"):
        lw.show(trial(reason="too wide", wg=8))
