"""What derived recipes make of chains of nests."""

import pickle

import loopy as lp
import numpy as np
import pytest
from random_sequences import PLANNED_FOR, unoptimised
from stepping import numbers

import loopwright as lw
from loopwright.backends.sizes import bytes_of
from loopwright.kernels.planning.derived import derive

DEVICES = pytest.mark.parametrize("family", list(PLANNED_FOR))


def first_plan(domains, statements, arrays, temporaries, sizes, family="cpu"):
    data = [lp.GlobalArg(names, np.float32, shape) for names, shape in arrays.items()]
    for names, shape in temporaries.items():
        data += [lp.TemporaryVariable(name, np.float32, shape, lp.AddressSpace.GLOBAL) for name in names.split(",")]
    domains = [f"{{{domain}}}" for domain in domains]
    knl = lp.make_kernel(domains, statements, [*data, ...], seq_dependencies=True, lang_version=(2018, 2))
    s = lw.Schedule(knl, sizes, PLANNED_FOR[family])
    recipe = derive(s)[0]
    assert pickle.loads(pickle.dumps(recipe._layouts))
    return recipe.schedule(s, **recipe.starts(s)[0])


def is_one_parallel_launch(s):
    (launch,) = s.program().launches
    return launch.groups[0] != "1" and ("lw_float8" in s.code("c") or launch.items[0] > 1)


def steps_of(s):
    return [step.name for step in s.steps]


@DEVICES
def test_an_elementwise_chain_keeps_only_scalars(native, family):
    statements = "a[i] = x[i] + 1\n... gbarrier\nb[j] = a[j]*a[j]\nz[k] = b[k] - a[k]\ny[l] = z[l]*b[l]"
    domains = [f"[{i}]: 0<={i}<n" for i in "ijkl"]
    s = first_plan(domains, statements, {"x,y,z": "n"}, {"a,b": "n"}, {"n": 3_000_000}, family)
    assert is_one_parallel_launch(s) and not any(each.shape for each in s._knl.temporary_variables.values())
    a = (x := numbers(77)) + 1
    np.testing.assert_array_equal(unoptimised(s)(x=x, z=x.copy())["y"], (a * a - a) * a * a)


@DEVICES
@pytest.mark.parametrize(("value", "is_stored"), [("2*x[a,b]", False), ("exp(x[a,b])", True)])
def test_what_is_cheap_is_recomputed_and_the_rest_is_kept_in_tiles(native, family, value, is_stored):
    domains = ["[a,b]: 0<=a<m and 0<=b<n", "[i,j]: 1<=i<m-1 and 1<=j<n-1"]
    statements = f"t[a,b] = {value}\ny[i,j] = t[i-1,j] + t[i+1,j] + t[i,j-1] + t[i,j+1]"
    s = first_plan(domains, statements, {"x,y": "m,n"}, {"t": "m,n"}, {"m": 3000, "n": 3000}, family)
    assert is_one_parallel_launch(s) and not s.program().temporaries
    assert ("fuse_nests" in steps_of(s), "inline" in steps_of(s)) == (is_stored, not is_stored)
    assert bool(s.program().launches[0].local_bytes) == (is_stored and family == "gpu")
    t = np.exp(x := numbers(70, 41)) if is_stored else 2 * (x := numbers(70, 41))
    expected = t[:-2, 1:-1] + t[2:, 1:-1] + t[1:-1, :-2] + t[1:-1, 2:]
    np.testing.assert_allclose(unoptimised(s)(x=x)["y"][1:-1, 1:-1], expected, rtol=1e-5)


@pytest.mark.parametrize(("family", "p"), [("cpu", 5), ("cpu", 8), ("gpu", 8)])
def test_tensor_products_get_constant_sizes_and_a_few_tiles(native, family, p):
    domains = ["[c,i,j,k]: 0<=c<e and 0<=i,j,k<p", "[d,f,g,l]: 0<=d<e and 0<=f,g,l<p"]
    statements = """
    for c, i, j
        <> total = sum(k, b[i,k]*u[c,k,j])
        t[c,i,j] = total
    end
    for d, f, g
        total = sum(l, b[g,l]*t[d,f,l])
        v[d,f,g] = total
    end
    """
    s = first_plan(domains, statements, {"u,v": "e,p,p", "b": "p,p"}, {"t": "e,p,p"}, {"e": 10**7, "p": p}, family)
    assert is_one_parallel_launch(s) and "specialize" in steps_of(s)
    assert ("layout" in steps_of(s)) == (p == 5)  # Only rows that fill no vector are worth a transposition.
    assert sum(bytes_of(each, s.sizes) for each in s.program().temporaries) < 4 * 10**7 * p * p / 50
    run = unoptimised(s)
    for length in (p, 3):
        u, b = numbers(131, length, length), numbers(length, length)
        np.testing.assert_array_equal(run(u=u, b=b)["v"], b @ u @ b.T)


def test_temporaries_that_cannot_be_fused_share_their_memory(native):
    loops = ["ab", "cd", "ef", "ij"]
    statements = [
        f"{to}[{i}] = sum({j}, w[{i},{j}]*{of}[{j}])" for to, of, (i, j) in zip("rsty", "xrst", loops, strict=True)
    ]
    domains = [f"[{i},{j}]: 0<={i},{j}<n" for i, j in loops]
    s = first_plan(domains, "\n".join(statements), {"x,y": "n", "w": "n,n"}, {"r,s,t": "n"}, {"n": 2000})
    assert len(s.program().temporaries) == 2
    x, w = numbers(9), numbers(9, 9)
    np.testing.assert_array_equal(unoptimised(s)(x=x, w=w)["y"], w @ w @ w @ w @ x)
