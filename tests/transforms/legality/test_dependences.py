"""Steps that would change the answer are refused, with the reason. Those that would not are accepted, and right."""

import pickle

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, quickest, schedule

import loopwright as lw
from loopwright.backends.opencl.devices import open_queue
from loopwright.ir.polyhedra import Region

pytestmark = pytest.mark.devices("native", "opencl")


def prefix_sum():
    return schedule("{[i]: 1<=i<16}", "a[i] = a[i] + a[i-1]", {"a": "16"})


def histogram(attributes=""):
    arrays = [lp.GlobalArg("h", np.int32, shape="4", for_atomic=bool(attributes)), lp.GlobalArg("idx", np.int32, "n")]
    statement = f"h[idx[i]] = h[idx[i]] + 1 {attributes}"
    return lw.Schedule(lp.make_kernel("{[i]: 0<=i<n}", statement, [*arrays, ...], lang_version=(2018, 2)))


def stencil():
    return schedule("{[i]: 1<=i<15}", "a[i] = a[i-1] + a[i+1]", {"a": "16"})


def total():
    return schedule(
        "{[i]: 0<=i<n}", "<float32>s = 0\ns = s + x[i]\nout[0] = s", {"x": "n", "out": "1"}, seq_dependencies=True
    )


def carried():
    """A temporary that carries its value from one k to the next."""
    statements = "for i, k\n<float32>t = 0 {if=k==0}\nt = t + a[i,k]\nb[i,k] = t\nend"
    return schedule("{[i,k]: 0<=i<4 and 0<=k<5}", statements, {"a": "4,5", "b": "4,5"}, seq_dependencies=True)


def by_loopy(s, device, **inputs):
    queue = open_queue(device)
    unit = lp.set_options(s.kernel, return_dict=True)
    with lp.CacheMode(False):
        return unit.executor(queue.context)(queue, **inputs)[1]


def barriers(s):
    return [insn.synchronization_kind for insn in s._knl.instructions if isinstance(insn, lp.BarrierInstruction)]


@pytest.mark.parametrize("make", [prefix_sum, stencil, histogram])
@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda s: s.tag(i="g.0"), "different work-groups"),
        (lambda s: s.split("i", 4, outer="g.0"), "different work-groups"),
        (lambda s: s.split("i", 4, inner="l.0"), "different work-items"),
        (lambda s: s.apply(lp.split_iname, "i", 4, inner_tag="l.0"), "different work-items"),
        (lambda s: s.apply(lambda knl: lp.tag_inames(knl, {"i": "g.0"})), "different work-groups"),
    ],
)
def test_a_dependent_loop_cannot_run_in_parallel(make, step, reason):
    with pytest.raises(lw.IllegalStep, match=reason):
        step(make())


@pytest.mark.parametrize("make", [prefix_sum, stencil])
def test_a_dependent_loop_cannot_be_a_vector(make):
    with pytest.raises(lw.IllegalStep, match="lanes of a vector"):
        make().vectorize("i", width=4)


def test_a_refusal_names_the_array_the_statements_and_two_iterations():
    s = schedule(
        "{[i]: 1<=i<9}",
        "a[i] = b[i-1] {id=first}\nb[i] = a[i] {id=second}",
        {"a": "9", "b": "9"},
        seq_dependencies=True,
    )
    with pytest.raises(lw.IllegalStep) as refusal:
        s.tag(i="ilp")
    assert str(refusal.value).startswith('step 1, tag(i="ilp"): statement second (`b[i] = a[i]`) writes b[1] at i=1, ')
    assert "and statement first (`a[i] = b[i + -1]`) reads it at i=2." in str(refusal.value)


def test_a_split_keeps_the_order_of_a_prefix_sum(device):
    a = np.arange(1, 17, dtype=np.float32)
    for s in (
        prefix_sum().split("i", 4),
        prefix_sum().split("i", 4, names="z,b"),
        prefix_sum().split("i", 4, inner="ilp"),
        prefix_sum().apply(lp.split_iname, "i", 4),
    ):
        agrees(s, quickest(device), ({"a": a}, {"a": np.cumsum(a)}))
    with pytest.raises(
        lw.IllegalStep, match=r"writes a\[3\] at i_inner=3, i_outer=0, and reads it at i_inner=0, i_outer=1"
    ):
        prefix_sum().split("i", 4).reorder("i_inner", "i_outer")
    with pytest.raises(lw.IllegalStep, match="no longer wait"):
        prefix_sum().split("i", 4).apply(lp.prioritize_loops, "i_inner,i_outer")


def test_reordering_follows_the_direction_of_the_dependence(device):
    def sweep(shift):
        return schedule("{[i,j]: 1<=i,j<5}", f"a[i,j] = a[i,j] + 2*a[i-1,j+{shift}]", {"a": "6,6"})

    with pytest.raises(lw.IllegalStep, match="no longer wait"):
        sweep(1).reorder("j", "i")
    for shift, s in ((-1, sweep(-1).reorder("j", "i")), (1, sweep(1).vectorize("j")), (1, sweep(1).tag(j="l.0"))):
        a, expected = numbers(6, 6), numbers(6, 6)
        for i in range(1, 5):
            expected[i, 1:5] += 2 * expected[i - 1, 1 + shift : 5 + shift]
        agrees(s, quickest(device), ({"a": a}, {"a": expected}))


def test_affine_subscripts_are_judged_exactly(device):
    evens = schedule("{[i]: 0<=i<n}", "a[2*i] = a[2*i+1] + a[2*i+3]", {"a": "2*n+2"})
    evens.split("i", 4, outer="g.0", inner="l.0")
    schedule("{[i]: 0<=i<n}", "a[i] = a[i+n]", {"a": "2*n"}).tag(i="g.0")
    schedule("{[i,j]: 0<=j<i<n}", "a[i,j] = a[j,i]", {"a": "n,n"}).tag(i="g.0", j="g.1")
    schedule("{[i,j]: 0<=i<n and 0<=j<m}", "<>k = i*m + j\no[k] = i", {"o": "n*m"}).tag(i="g.0", j="g.1")
    with pytest.raises(lw.IllegalStep, match="work-groups"):
        schedule("{[i,j]: 0<=i<n and 0<=j<=m}", "o[i*m + j] = i", {"o": "n*m+1"}).tag(i="g.0")

    # A vector may read ahead of what it writes, and may read what lies a whole vector behind.
    a = numbers(20)
    ahead = schedule("{[i]: 0<=i<19}", "a[i] = a[i+1]", {"a": "20"}).vectorize("i", width=4)
    agrees(ahead, quickest(device), ({"a": a}, {"a": np.append(a[1:], a[-1])}))
    behind = schedule("{[i]: 4<=i<20}", "a[i] = a[i-4]", {"a": "20"})
    agrees(behind.vectorize("i", width=4), quickest(device), ({"a": a}, {"a": np.tile(a[:4], 5)}))
    with pytest.raises(lw.IllegalStep, match="lanes"):
        behind.vectorize("i", width=8)


def test_updates_may_be_reordered_but_not_raced(device):
    s = schedule("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = c[i,j] + a[i,k]*b[k,j]", dict.fromkeys("abc", "n,n"))
    tiled = s.split("i", 2, outer="g.0", inner="ilp").split("k", 3).reorder("k_inner", "j", "k_outer").vectorize("j")
    a, b, c = numbers(7, 7), numbers(7, 7).T.copy(), numbers(7, 7) + 1
    agrees(tiled, quickest(device), ({"a": a, "b": b, "c": c}, {"c": c + a @ b}))
    with pytest.raises(lw.IllegalStep, match=r"c\[0, 0\] at i=0, j=0, k=0, .* at i=0, j=0, k=1"):
        s.tag(k="g.0")
    horner = schedule("{[i]: 0<=i<8}", "y[0] = 2*y[0] + x[i]", {"x": "8", "y": "1"}).split("i", 4)
    with pytest.raises(lw.IllegalStep, match="no longer wait"):
        horner.reorder("i_inner", "i_outer")


@pytest.mark.filterwarnings("ignore")
def test_a_running_total_can_be_reordered_and_vectorised(device):
    x = numbers(23)
    s = total().split("i", 3).reorder("i_inner", "i_outer").vectorize("i_outer", width=4)
    agrees(s, quickest(device), ({"x": x}, {"out": [x.sum()]}))
    assert device.target != "opencl" or by_loopy(s, device, x=x)["out"] == x.sum()
    with pytest.raises(lw.IllegalStep, match="different copies"):
        total().split("i", 4, inner="l.0")


def test_a_temporary_of_each_iteration_ties_no_iterations(device):
    s = schedule("{[i,j]: 0<=i,j<n}", "<>t = a[i,j] + 1\nb[i,j] = t*t", {"a": "n,n", "b": "n,n"})
    a = numbers(7, 7)
    s = s.reorder("j", "i").split("i", 4, outer="g.0", inner="l.0").vectorize("j", width=4)
    agrees(s, quickest(device), ({"a": a}, {"b": (a + 1) ** 2}))


def test_a_temporary_that_carries_a_value_needs_its_own_copies(device):
    a = numbers(4, 5)
    for tag in ("ilp", "vec", "l.0"):
        agrees(carried().tag(i=tag), quickest(device), ({"a": a}, {"b": a.cumsum(1)}))
    with pytest.raises(lw.IllegalStep, match="overwrite the value"):
        carried().reorder("k", "i")
    with pytest.raises(lw.IllegalStep, match="different copies"):
        carried().tag(k="ilp")


def test_fission_cannot_part_a_temporary_from_its_reader():
    statements = "for i\n<>t = x[i]\ny[i] = 2*t\nend"
    s = schedule("{[i]: 0<=i<n}", statements, {"x": "n", "y": "n"}).split("i", 4)
    with pytest.raises(lw.IllegalStep, match="overwrite the value"):
        s.fission("i_outer", "y")


def test_a_work_group_shares_the_result_of_its_reduction(device):
    s = schedule("{[i,j,k]: 0<=i<n and 0<=j,k<8}", "<>t = sum(j, a[i,j])\nb[i,k] = a[i,k]*t", {"a": "n,8", "b": "n,8"})
    a = numbers(3, 8)
    agrees(s.tag(i="g.0", j="l.0", k="l.0"), device, ({"a": a}, {"b": a * a.sum(1, keepdims=True)}))


def test_atomic_updates_may_run_in_parallel(device):
    idx = np.arange(37, dtype=np.int32) % 3
    s = histogram("{atomic}").split("i", 8, outer="g.0").split("i_inner", 2, outer="l.0", inner="vec")
    agrees(s, device, ({"idx": idx, "h": np.zeros(4, np.int32)}, {"h": [13, 12, 12, 0]}))


def test_the_override_is_explicit_and_recorded(device):
    s = schedule("{[i]: 0<=i<n}", "y[to[i]] = x[i]", {"x": "n", "y": "n", "to": ("n", np.int32)})
    with pytest.raises(lw.IllegalStep, match=r'may write the same element .* assume_independent\("y"\)'):
        s.tag(i="g.0")
    trusted = s.assume_independent("y").split("i", 4, outer="g.0", inner="l.0")
    x, to = numbers(7), np.arange(7, dtype=np.int32)[::-1].copy()
    agrees(trusted, quickest(device), ({"x": x, "to": to}, {"y": x[::-1]}))
    assert str(trusted.steps[0]) == 'assume_independent("y")'
    assert lw.Schedule.from_json(s.kernel, trusted.to_json()).code() == trusted.code()
    with pytest.raises(lw.Error, match="no written variable 'x'"):
        s.assume_independent("x")
    # A kernel that arrives in parallel is taken at its word.
    lw.Schedule(lp.tag_inames(s.kernel, {"i": "g.0"})).apply(lp.assume, "n > 0")


def test_a_prefetch_must_see_every_earlier_write(device):
    statements = "a[0] = 3 {id=start}\na[i] = a[i] + a[i-1] {dep=start}"
    s = schedule("{[i]: 1<=i<16}", statements, {"a": "16"})
    for step in (lambda: s.prefetch("a", "i"), lambda: s.split("i", 4).pack("a", "i_inner")):
        with pytest.raises(lw.IllegalStep, match=r"writes a\[[14]\] .* no longer wait"):
            step()
    a = numbers(11)
    doubling = schedule("{[i]: 0<=i<n}", "a[i] = 2*a[i]", {"a": "n"})
    for split in (doubling.split("i", 4), doubling.split("i", 4, outer="g.0", inner="l.0")):
        agrees(split.prefetch("a", "i_inner"), quickest(device), ({"a": a}, {"a": 2 * a}))


@pytest.mark.filterwarnings("ignore")
def test_two_nests_of_different_lengths_share_an_axis(device):
    domains, shapes = ["{[i]: 0<=i<n}", "{[j]: 0<=j<m}"], {"x": "n", "y": "n", "z": "m"}

    def both(second):
        s = schedule(domains, f"y[i] = 2*x[i]\n{second}", shapes)
        return s.split("i", 4, outer="g.0", inner="l.0").split("j", 4, outer="g.0", inner="l.0")

    x, apart, chained = numbers(9), both("z[j] = j"), both("z[j] = y[n-1] + j")
    assert (barriers(apart), barriers(chained)) == ([], ["global"])
    agrees(apart, device, *(({"x": x, "m": m}, {"y": 2 * x, "z": np.arange(m)}) for m in (0, 3, 21)))
    agrees(chained, quickest(device), ({"x": x, "y": x, "m": 21}, {"z": 2 * x[-1] + np.arange(21)}))

    half = schedule(domains, "y[i] = 2*x[i]\nz[j] = j", shapes).assume("n >= 1").split("i", 4, outer="g.0", inner="l.0")
    outputs = by_loopy(half, device, x=x, m=5) if device.target == "opencl" else half.compile(device)(x=x, m=5)
    np.testing.assert_array_equal(np.append(outputs["y"], outputs["z"]), np.append(2 * x, np.arange(5)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("outer", "kinds"), [("g.0", {"global"}), (None, {"local"})])
def test_a_time_loop_gets_its_barriers(device, outer, kinds):
    statements = "for t\nb[i] = a[i-1] + a[i+1]\na[j] = b[j]\nend"
    s = schedule(["{[t]: 0<=t<3}", "{[i,j]: 1<=i,j<11}"], statements, {"a": "12", "b": "12"}, seq_dependencies=True)
    s = s.split("i", 4, outer=outer, inner="l.0").split("j", 4, outer=outer, inner="l.0")
    a, expected = numbers(12), numbers(12)
    for _ in range(3):
        expected[1:11] = expected[:10] + expected[2:]
    assert set(barriers(s)) == kinds
    agrees(s, device, ({"a": a, "b": a}, {"a": expected}))
    if device.target == "opencl":
        np.testing.assert_array_equal(by_loopy(s, device, a=a.copy(), b=np.zeros_like(a))["a"], expected)


def test_groups_may_meet_in_different_steps_of_a_time_loop(device):
    statements = "for t, i\nb[t+1,i] = a[t,i-1]\na[t+1,i] = b[t+1,i] + b[t,i+1]\nend"
    s = schedule(["{[t]: 0<=t<3}", "{[i]: 1<=i<5}"], statements, {"a": "4,6", "b": "4,6"}, seq_dependencies=True)
    s = lw.Schedule(lp.prioritize_loops(s.kernel, "t,i")).tag(i="g.0")
    a, b = numbers(4, 6), numbers(4, 6) + 1
    for t in range(3):
        b[t + 1, 1:5] = a[t, :4]
        a[t + 1, 1:5] = b[t + 1, 1:5] + b[t, 2:]
    agrees(s, quickest(device), ({"a": numbers(4, 6), "b": numbers(4, 6) + 1}, {"a": a, "b": b}))


def test_no_barrier_is_added_where_a_temporary_would_not_survive_it():
    statements = "for i\n<>t = x[i]\ny[i] = t\nz[i] = t + y[i-1]\nend"
    s = schedule("{[i]: 1<=i<n}", statements, dict.fromkeys("xyz", "n"), seq_dependencies=True)
    with pytest.raises(lw.IllegalStep, match=r"writes y\[1\] at i=1.* different work-groups"):
        s.tag(i="g.0")


def test_plain_loopy_functions_are_checked_in_a_search_and_after_pickling():
    from loopwright.transforms.recipe import as_recipe

    def spread(knl, wg):
        return lp.split_iname(knl, "i", wg, outer_tag="g.0", inner_tag="l.0")

    with pytest.raises(lw.IllegalStep, match=r"spread\(wg=4\).* race"):
        as_recipe(spread).schedule(prefix_sum(), wg=4)
    with pytest.raises(lw.IllegalStep, match="work-items"):
        pickle.loads(pickle.dumps(prefix_sum().split("i", 4))).tag(i_inner="l.0")


def test_fission_leaves_no_loop_without_the_one_that_bounds_it():
    s = schedule("{[i]: 0<=i<n}", "<> t = x[i]\ny[i] = t", {"x,y": "n"}).split("i", 3, outer="g.0", inner="l.0")
    s = s.fission("i_inner", "y").buffer("y").fission("i_outer", "y_buffer")
    with pytest.raises(lw.IllegalStep, match="bounded by i_outer_second"):
        s.fission("i_outer_second", "y")


def test_a_loop_on_the_host_stays_whole_and_outside_reductions(native):
    statements = "for i\ny[i] = sum(k, a[i,k])\nfor j\n<> t = a[i,j]\nz[i,j] = t {id=last}\nend\nend"
    s = schedule("{[i,j,k]: 0<=i,j,k<4}", statements, {"a,z": "4,4", "y": "4"}, seq_dependencies=True).new_launch(
        "last"
    )
    a = numbers(4, 4)
    agrees(s.reduce_across_groups("k"), native, ({"a": a}, {"y": a.sum(axis=1), "z": a}))
    with pytest.raises(lw.IllegalStep):
        s.tag(i="ilp.seq")


def test_a_time_loop_cannot_move_inside_the_loops_of_one_launch(native):
    statements = "for t\na[i] = 2*a[i] + b[i]\nb[j] = a[j] {id=second}\nend"
    s = schedule("{[t,i,j]: 0<=t,i,j<4}", statements, {"a,b": "4"}, seq_dependencies=True).new_launch("second")
    with pytest.raises(lw.IllegalStep):
        s.reorder("i", "t")


def test_a_tiled_product_needs_no_dependence_test(monkeypatch):
    s = schedule("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])", dict.fromkeys("abc", "n,n"))
    monkeypatch.setattr(Region, "renamed", None)  # Every test on a pair of iterations begins with it.
    s = s.split("j", 16, outer="g.0").vectorize("j_inner", width=8).register_tile(i=4).split("k", 32)
    assert len(s.steps) == 4


def test_fission_leaves_no_copy_behind_in_the_loop_of_a_sum():
    statements = "y[i] = x[i] {id=first}\nz[i] = sum(k, x[i+k]) {dep=first}"
    s = schedule("{[i,k]: 0<=i<5 and 0<=k<=i}", statements, {"x": "10", "y,z": "5"}).prefetch("x", ["i"])
    with pytest.raises(lw.IllegalStep, match="inside the loop of a reduction"):
        s.fission("i", "z")


@pytest.mark.parametrize("tag", ["l.0", "g.1"])
def test_partial_results_are_kept_apart_in_a_parallel_loop_around_a_barrier(native, tag):
    statements = "for i\ny[i] = a[i,0]\n... gbarrier {id=wait}\nz[i] = sum(k, a[i,k])\nend"
    s = schedule("{[i,k]: 0<=i,k<4}", statements, {"a": "4,4", "y,z": "4"}, seq_dependencies=True)
    s, a = s.fission("i", "wait").tag(i_second=tag).reduce_across_groups("k", 0), numbers(4, 4)
    agrees(s, native, ({"a": a}, {"y": a[:, 0], "z": a.sum(1)}))


def test_decouple_keeps_a_bound_that_only_the_moved_loop_implies(native):
    s = schedule("{[i,j,k]: 1<=i<n and 0<=j<=i and 0<=k<i}", "y[i,j] = 1 + sum(k, x[k])", {"x": "n", "y": "n,n"})
    s, expected = s.split("i", 2).decouple("k", "i_outer,i_inner"), np.tril(np.arange(5)[:, None] + np.ones(5))
    expected[0, 0] = 0
    agrees(s, native, ({"x": np.ones(5, np.float32), "y": np.zeros((5, 5), np.float32)}, {"y": expected}))
