"""Groups, priorities, and kernels that loopy has already preprocessed or linearised."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")

x = numbers(6)


def test_groups_that_conflict_are_not_interleaved(device):
    statements = """
    for i
        <> t = 0          {id=start}
        t = x[i] + 1      {id=w1, dep=start, groups=up, conflicts=down}
        t = x[i] - 1      {id=w2, dep=start, groups=down, conflicts=up}
        above[i] = t      {dep=w1, groups=up, conflicts=down}
        below[i] = t      {dep=w2, groups=down, conflicts=up}
    end
    """
    s = schedule("{[i]: 0<=i<n}", statements, dict.fromkeys(["x", "above", "below"], "n"))
    for each in (s, s.vectorize("i", width=4)):
        agrees(each, device, ({"x": x}, {"above": x + 1, "below": x - 1}))


def test_groups_that_cannot_be_kept_apart_are_refused():
    statements = ["a[0] = 1 {id=p, groups=g}", "a[1] = 2 {id=q, dep=p, conflicts=g}", "a[2] = 3 {dep=q, groups=g}"]
    with pytest.raises(lw.Error, match="conflicts_with_groups"):
        schedule("{:}", statements, {"a": "3"}).code()


@pytest.mark.parametrize(("first", "second", "last"), [(5, 1, 2), (1, 5, 1)])
def test_a_priority_orders_what_nothing_else_does(device, first, second, last):
    statements = [f"y[0] = 1 {{id=p, nosync=q, priority={first}}}", f"y[0] = 2 {{id=q, nosync=p, priority={second}}}"]
    agrees(schedule("{:}", statements, {"y": "1"}), device, ({}, {"y": [last]}))


@pytest.mark.parametrize("stage", [lp.preprocess_kernel, lambda knl: lp.linearize(lp.preprocess_kernel(knl))])
def test_a_kernel_that_loopy_has_worked_on_runs_and_takes_steps(device, stage):
    statements = ["top[i], at[i] = argmax(j, a[i,j], j)", "total[i] = sum(k, sqrt(a[i,k]**2))"]
    knl = lp.make_kernel("{[i,j,k]: 0<=i<n and 0<=j,k<3}", statements, default_offset=lp.auto, lang_version=(2018, 2))
    s, a = lw.Schedule(stage(lp.add_dtypes(knl, {"a": np.float32}))), np.arange(15, dtype="f4").reshape(5, 3) - 4
    for each in (s, s.vectorize("i", width=4)):
        agrees(each, device, ({"a": a}, {"top": a[:, 2], "at": 2, "total": abs(a).sum(1)}))


@pytest.mark.devices("native", "opencl", "emulator")
def test_a_saved_temporary_outlives_the_barriers_in_a_loop(device):
    statements = "for i\n<> t = x[i]\nfor step\nt = 3*t + step\n... gbarrier\nend\ny[i] = t\nend"
    s = schedule("{[i,step]: 0<=i<6 and 0<=step<2}", statements, {"x": "6", "y": "6"}, seq_dependencies=True)
    knl = lp.save_and_reload_temporaries(lp.linearize(lp.preprocess_kernel(lp.tag_inames(s.kernel, "i:l.0"))))
    knl = knl.with_kernel(lp.get_one_linearized_kernel(knl.default_entrypoint, knl.callables_table))
    agrees(lw.Schedule(knl), quickest(device), ({"x": x}, {"y": 9 * x + 1}))


@pytest.mark.parametrize("is_linearised", [False, True])
def test_global_barriers_are_inserted_on_request(device, is_linearised):
    s = schedule("{[i,j]: 0<=i,j<6}", ["t[i] = 2*x[i]", "y[j] = t[5 - j]"], dict.fromkeys("xty", "6"))
    knl = lp.set_options(lp.tag_inames(s.kernel, "i:g.0, j:g.0"), insert_gbarriers=True)
    s = lw.Schedule(lp.linearize(lp.preprocess_kernel(knl)) if is_linearised else knl)
    assert len(s.program().launches) == 2
    agrees(s, device, ({"x": x, "t": 0 * x}, {"y": 2 * x[::-1]}))
