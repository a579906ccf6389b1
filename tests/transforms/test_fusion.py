"""fuse_nests, inline on arrays, reuse_storage and specialize."""

import loopy as lp
import numpy as np
import pytest
from random_sequences import unoptimised
from stepping import numbers

import loopwright as lw


def chain(domains, statements, arrays, temporaries, dtype=np.float32):
    """`arrays` and `temporaries` map names to shapes, or to pairs of shape and type."""

    def described(shapes):
        return [
            (name, *(s if isinstance(s, tuple) else (s, dtype))) for key, s in shapes.items() for name in key.split(",")
        ]

    data = [lp.GlobalArg(name, kind, shape) for name, shape, kind in described(arrays)]
    data += [lp.TemporaryVariable(n, kind, s or (), lp.AddressSpace.GLOBAL) for n, s, kind in described(temporaries)]
    domains = [f"{{{domain}}}" for domain in domains]
    return lw.Schedule(lp.make_kernel(domains, statements, [*data, ...], seq_dependencies=True, lang_version=(2018, 2)))


def held(s):
    """The shapes of the temporary arrays."""
    return sorted(each.shape for each in s._knl.temporary_variables.values() if each.shape)


@pytest.fixture(scope="module")
def blur():
    return chain(
        ["[a,b]: 0<=a<m and 0<=b<n", "[c,d]: 0<=c<m and 1<=d<n-1", "[i,j]: 1<=i<m-1 and 1<=j<n-1"],
        "s[a,b] = x[a,b]*x[a,b]\nt[c,d] = s[c,d-1] + s[c,d+1]\ny[i,j] = t[i-1,j] - t[i,j] + 2*t[i+1,j]",
        {"x,y": "m,n"},
        {"s,t": "m,n"},
    )


def blurs(s):
    run = unoptimised(s)
    for shape in [(11, 14), (3, 3), (2, 9), (0, 0)]:
        x, expected = numbers(*shape), np.full(shape, 7, np.float32)
        t = x[:, :-2] ** 2 + x[:, 2:] ** 2
        expected[1:-1, 1:-1] = t[:-2] - t[1:-1] + 2 * t[2:]
        np.testing.assert_array_equal(run(x=x, y=np.full(shape, 7, np.float32))["y"], expected)


def test_tiles_compute_their_halos_and_run_in_parallel(native, blur):
    s = blur.fuse_nests("s,t,y", {"i": 4, "j": 5})
    assert held(s) == [(6, 5), (6, 7)]
    s = s.tag(i_outer="g.0", j_outer="g.1").vectorize("j_inner", width=4)
    assert (len(s.program().launches), s.program().temporaries) == (1, ())
    blurs(lw.Schedule.from_json(blur, s.to_json()))


def test_a_ring_keeps_the_halo_and_its_tiles_in_order(native, blur):
    s = blur.fuse_nests("s,t,y", {"i": 4, "j": 5}).fuse_nests("s_tile,t_tile,y", {"i_inner": 1}, keep_halo=True)
    assert held(s) == [(3, 5), (7,)]
    blurs(s.tag(i_outer="g.0"))
    for change in (lambda: s.tag(i_inner="g.0"), lambda: s.reorder("i_inner", "j_outer")):
        with pytest.raises(lw.IllegalStep):
            change()


def test_whole_rows_take_turns_in_a_few_copies(native, blur):
    assert len(blur.fuse_nests("t,y", {"i": 2}, copies=3).program().temporaries) == 2
    s = blur.fuse_nests("s,t,y", {"i": 2}, copies=3)
    assert [each.shape for each in s.program().temporaries] == [("3", "4", "n")] * 2
    blurs(s.split("i_outer", 3, inner="g.0"))
    with pytest.raises(lw.IllegalStep):
        s.tag(i_outer="g.0")


def test_items_hand_a_tile_on_in_local_memory(native, blur):
    s = blur.fuse_nests("s,t,y", {"i": 2, "j": 6}).tag(b_inner="l.0", d_inner="l.0", j_inner="l.0", i_outer="g.0")
    (launch,) = s.program("cuda").launches
    assert launch.has_barrier and launch.local_bytes >= 4 * (4 * 8 + 4 * 6)
    blurs(s)


def test_scalars_still_wrap_and_halves_still_round(native):
    statements = "a[i] = 1000000*i\nb[j] = a[j] // 3 + x[j]\nc[k] = b[k] / 7.0\ny[l] = c[l]"
    temporaries = {"a": ("n", np.int32), "b": ("n", np.int8), "c": ("n", np.float16)}
    plain = chain([f"[{i}]: 0<={i}<n" for i in "ijkl"], statements, {"x": ("n", np.int32), "y": "n"}, temporaries)
    fused, x = plain.fuse_nests("a,b,c,y", {"l": 1}), numbers(3000, dtype=np.int32)
    assert [each.name for each in fused.program().temporaries] == ["c"]
    a = (np.arange(3000) * 1000000).astype(np.int32)
    expected = ((a // 3 + x).astype(np.int8) / np.float32(7)).astype(np.float16)
    for s in (fused, plain.inline("a").inline("b")):
        np.testing.assert_array_equal(unoptimised(s)(x=x)["y"], expected)


def test_a_boundary_and_a_coarse_grid_line_up(native):
    plain = chain(
        ["[i]: 1<=i<2*n", "[j]: 0<=j<n"],
        "t[0] = 5\nt[i] = x[i] - x[i-1]\nw = 3\nt[2*n] = 9\ny[j] = t[2*j] + 2*t[2*j+1] + t[2*j+2]",
        {"x": "2*n", "y": "n", "w": ((), np.float32)},
        {"t": "2*n+1"},
    ).assume("n > 0")
    s = plain.fuse_nests("t,y", {"j": 3})
    assert held(s) == [(7,)]
    t = np.concatenate([[5], np.diff(x := numbers(16)), [9]])
    np.testing.assert_array_equal(unoptimised(s)(x=x)["y"], t[:-2:2] + 2 * t[1::2] + t[2::2])
    with pytest.raises(lw.IllegalStep, match="multiple of 2"):
        plain.fuse_nests("t,y", {"i": 3})


def test_an_input_that_is_overwritten_needs_its_halo_kept(native):
    statements = "t[i] = u[i]*u[i]\nu[j] = t[j-1] + t[j+1]"
    plain = chain(["[i]: 0<=i<n", "[j]: 1<=j<n-1"], statements, {"u": "n"}, {"t": "n"})
    with pytest.raises(lw.IllegalStep, match=r"reads u\[\d+\]"):
        plain.fuse_nests("t,u", {"j": 4})
    u = numbers(13)
    found = unoptimised(plain.fuse_nests("t,u", {"j": 4}, keep_halo=True))(u=u.copy())["u"]
    np.testing.assert_array_equal(found[1:-1], u[:-2] ** 2 + u[2:] ** 2)
    with pytest.raises(lw.IllegalStep, match="u may change"):
        plain.inline("t")


@pytest.mark.parametrize(
    ("statements", "named", "options", "cause"),
    [
        ("t[i] = x[i]\nz[i] = 1\ny[j] = t[j-1] + t[j+1]", "t,y", {}, "also writes z"),
        ("t[i] = x[i]\nz[k] = t[k]\ny[j] = t[j] + z[j]", "t,y", {}, "has to run between"),
        ("t[i] = x[i]\ny[j] = t[n-1-j]", "t,y", {}, r"writes t\[\d+\]"),
        ("t[i] = x[i]\ny[j] = t[j-1]\nt[k] = y[k]\nz[l] = t[l]", "t,y,z", {"keep_halo": True}, "overwrites t"),
    ],
)
def test_what_cannot_be_fused_is_refused(statements, named, options, cause):
    domains = [f"[{i}]: {'1<=j<n-1' if i == 'j' else f'0<={i}<n'}" for i in "ijkl" if f"[{i}]" in statements]
    with pytest.raises(lw.IllegalStep, match=cause):
        chain(domains, statements, {"x,y,z": "n"}, {"t": "n"}).fuse_nests(named, {"j": 4}, **options)


def test_bad_arguments_are_named(blur):
    for arguments, options, cause in [
        (("s,q", {"i": 2}), {}, "no statement 'q'"),
        (("tag:late", {"i": 2}), {}, "no statement matches"),
        (("s,t", {"i": 2}), {}, "lies wholly inside i"),
        (("t,y", "i"), {}, "gives each loop a length"),
        (("t,y", {"i": 0}), {}, "at least 1"),
        (("t,y", {"i": 2, "j": 2}), {"keep_halo": True}, "along one loop"),
    ]:
        with pytest.raises(lw.Error, match=cause):
            blur.fuse_nests(*arguments, **options)


def test_a_value_that_outlives_a_time_step_stays():
    statements = "for s\nif s == 0\nt[i] = x[i]\nend\ny[j] = y[j] + t[j]\nend"
    plain = chain(["[s]: 0<=s<3", "[i]: 0<=i<n", "[j]: 0<=j<n"], statements, {"x,y": "n"}, {"t": "n"})
    assert [each.name for each in plain.fuse_nests("t,y", {"j": 4}).program().temporaries] == ["t"]


def test_a_tile_is_not_taken_for_fresh_in_a_loop_that_is_fused_later(native):
    statements = "t[a,b] = x[a,b]\ny[i,j] = t[i,j] + (t[i,j-1] if j > 0 else 0)"
    plain = chain(["[a,b]: 0<=a<n and 0<=b<8", "[i,j]: 0<=i<n and 0<=j<8"], statements, {"x,y": "n,8"}, {"t": "n,8"})
    s = plain.fuse_nests("t,y", {"i": 1}).fuse("b", "j")
    with pytest.raises(lw.IllegalStep):
        s.reverse("b")
    shared, x = s.tag(b="g.0"), numbers(3, 8)
    assert len(shared.program().functions) == 2
    np.testing.assert_array_equal(unoptimised(shared)(x=x)["y"], x + np.pad(x[:, :-1], [(0, 0), (1, 0)]))


@pytest.mark.parametrize(
    ("step", "loop"),
    [
        (lambda s: s.fuse_nests("t,y", {"j": 4}).reschedule("b_inner,j_inner"), "b_inner"),
        (lambda s: s.fuse_nests("t,y", {"j": 4}).tile_nest("b_inner", 2, around="j_inner"), "b_inner_tile"),
        (lambda s: s.fuse_nests("t,y", {"i": 1}, copies=2).shift("i", 1, "y"), "i"),
    ],
)
def test_a_tile_is_not_taken_for_fresh_once_its_nests_are_reordered(step, loop):
    statements = "t[a,b] = x[a,b]\ny[i,j] = t[i,j] + t[i,j-1]"
    shape = "3,n" if loop != "i" else "n,n"
    domains = [f"[{i},{j}]: 0<={i}<{shape[0]} and {low}<={j}<n" for i, j, low in ("ab0", "ij1")]
    s = step(chain(domains, statements, {"x,y": shape}, {"t": shape}))
    with pytest.raises(lw.IllegalStep, match="t_tile"):
        s.reverse(loop)


def test_tiles_of_a_split_loop_leave_the_outer_part_its_bounds(native):
    plain = chain(["[i]: 1<=i<n"], "t[i] = 2*x[i]\ny[i] = t[i] + y[i-1]", {"x,y": "n"}, {"t": "n"})
    s = plain.split("i", 3).fuse_nests("t,y", {"i_inner": 1})
    assert lw.Schedule(s.kernel, {"n": 7}).extent("i_outer") == 3
    x = numbers(7)
    found = unoptimised(s.new_launch("y"))(x=x, y=2 * x)["y"]
    np.testing.assert_array_equal(found, 2 * x.cumsum())


def test_a_later_write_waits_for_the_reads_that_inlining_adds(native):
    statements = "t[i] = 2*x[i] {id=fill, dep=*}\ny[j] = t[n-1-j] {dep=fill}\nx[k] = 0 {dep=fill}"
    data = [
        lp.GlobalArg("x,y", np.float32, "n"),
        lp.TemporaryVariable("t", np.float32, "n", lp.AddressSpace.GLOBAL),
        ...,
    ]
    knl = lp.make_kernel("{[i,j,k]: 0<=i,j,k<n}", statements, data, lang_version=(2018, 2))
    found = unoptimised(lw.Schedule(knl).inline("t"))(x=numbers(5))
    np.testing.assert_array_equal(found["y"], 2 * numbers(5)[::-1])


def test_an_array_is_recomputed_at_any_subscript(native, blur):
    blurs(s := blur.inline("t").inline("s"))
    assert held(s) == []
    arrays = {"x,y": "n", "at": ("n", np.uint8)}
    statements = "t[i] = 2*i + (x[i-1] if i - 1 >= 0 else 0)\ny[j] = t[at[j]]"
    plain = chain(["[i]: 0<=i<n", "[j]: 0<=j<n"], statements, arrays, {"t": "n"})
    x, at = numbers(200), np.arange(200, dtype=np.uint8)[::-1].copy()
    t = 2 * np.arange(200) + np.concatenate([[0], x[:-1]])
    np.testing.assert_array_equal(unoptimised(plain.inline("t"))(x=x, at=at)["y"], t[at])
    with pytest.raises(lw.IllegalStep, match="no earlier nest has set"):
        chain(["[i]: 1<=i<n", "[j]: 0<=j<n"], "t[i] = x[i-1]\ny[j] = t[at[j]]", arrays, {"t": "n"}).inline("t")


def test_storage_is_reused_only_once_it_is_free(native):
    statements = "a[i] = x[i] + 1\nb[j] = a[n-1-j]\nc[k] = 2*b[n-1-k]\nd[l] = c[n-1-l] + b[l]\ny[h] = d[h] + c[h]"
    plain = chain([f"[{i}]: 0<={i}<n" for i in "ijklh"], statements, {"x,y": "n"}, {"a,b,d": "n", "c": "n+2"})
    s, x = plain.reuse_storage(), numbers(9)
    assert {each.name: each.shape for each in s.program().temporaries} == {"a": ("n + 2",), "b": ("n",), "d": ("n",)}
    np.testing.assert_array_equal(unoptimised(s)(x=x)["y"], 3 * (x[::-1] + 1) + 2 * (x + 1))
    with pytest.raises(lw.IllegalStep, match="x must be a temporary"):
        plain.reuse_storage("a,x")
    with pytest.warns(match="changes nothing"):  # The promise is not for c.
        plain.assume_independent("a").reuse_storage()
    with pytest.raises(lw.IllegalStep, match="a is assumed to be independent"):
        plain.assume_independent("a").reuse_storage("a,c")


def test_a_specialised_copy_runs_beside_a_loop_that_is_empty_at_its_size(native):
    plain = chain(["[i,j]: 0<=i<n and 1<=j<n"], "y[i] = x[i]\nz[j] = x[j-1]", {"x,y,z": "n"}, {})
    assert unoptimised(plain.specialize(n=1))(x=np.full(1, 7, np.float32))["y"].tolist() == [7]
    nested = chain(
        ["[t]: 0<=t<m", "[i,j]: t<=i<m and 1<=j<n"], "for t\ny[i] = 1\nz[j] = 1\nend", {"y": "m", "z": "n"}, {}
    )
    with pytest.raises(lw.IllegalStep, match="a loop that would be empty"):
        nested.specialize(n=1)


def test_a_specialised_copy_runs_at_its_size_and_the_original_at_others(native):
    statements = "t[c,i] = sum(k, b[i,k]*u[c,k])\nv[d,j] = v[d,j] + sum(l, b[l,j]*t[d,l])"
    domains = ["[c,i,k]: 0<=c<e and 0<=i,k<p", "[d,j,l]: 0<=d<e and 0<=j,l<p"]
    s = chain(domains, statements, {"u,v": "e,p", "b": "p,p"}, {"t": "e,p"}).fuse_nests("t,v", {"d": 2}, copies=2)
    s = s.specialize("t_tile,v", p=4).unroll("k_fixed").vectorize("j_fixed")
    assert s._knl.temporary_variables["t_tile_fixed"].shape == (2, 4)
    run = unoptimised(s)
    for p in (3, 4, 5):
        u, b = numbers(7, p), numbers(p, p)
        np.testing.assert_array_equal(run(u=u, b=b, v=u.copy())["v"], u + u @ b.T @ b)


@pytest.mark.parametrize("name", ["late", "v", "id:late", "writes:v", "tag:heavy", "reads:u and not writes:u"])
def test_statements_are_named_as_in_loopy(name):
    statements = "u[i] = 2*x[i]\nv[{0}] = u[{0}] {{id=late, tags=heavy}}"
    apart = chain(["[i]: 0<=i<n", "[j]: 0<=j<n"], statements.format("j"), {"x,u,v": "n"}, {})
    assert len(apart.new_launch(name).program().launches) == 2
    together = chain(["[i]: 0<=i<n"], statements.format("i"), {"x,u,v": "n"}, {})
    assert together.fission("i", name)._knl.id_to_insn["late"].within_inames == {"i_second"}
    with pytest.raises(lw.Error, match="no statement matches"):
        apart.new_launch("writes:x")
