"""Temporaries with a `base_storage`."""

import loopy as lp
import numpy as np
import pytest
from stepping import agrees, numbers, schedule

import loopwright as lw

pytestmark = pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")

x = numbers(6)
ONE_AFTER_THE_OTHER = ["u[i] = x[i]", "first[j] = u[5 - j]", "v[k] = 3*x[k]", "second[l] = v[5 - l]"]


def kernel(statements, *temporaries):
    args = [lp.GlobalArg("x,first,second", np.float32, shape=6), *temporaries]
    return lp.make_kernel("{[i,j,k,l]: 0<=i,j,k,l<6}", statements, args, seq_dependencies=True, lang_version=(2018, 2))


def in_pool(name, shape=(6,), dtype=np.float32, **more):
    return lp.TemporaryVariable(name, dtype, shape, lp.AddressSpace.PRIVATE, base_storage="pool", **more)


def test_one_temporary_shows_what_the_other_wrote(device):
    pool = lp.TemporaryVariable("pool", np.float32, (8,), lp.AddressSpace.PRIVATE)
    views = in_pool("u", offset=2), in_pool("grid", (2, 3), offset=2, order="F"), in_pool("one", (), offset=7)
    s = lw.Schedule(kernel(["u[i] = x[i]", "first[j] = grid[j // 3, j % 3]", "second[l] = one"], pool, *views))
    agrees(s, device, ({"x": x}, {"first": x.reshape(3, 2).T.ravel(), "second": x[5]}))


@pytest.mark.parametrize("prepare", [lp.allocate_temporaries_for_base_storage, lambda knl: knl])
def test_steps_see_that_they_meet(device, prepare):
    s = lw.Schedule(prepare(kernel(ONE_AFTER_THE_OTHER, in_pool("u"), in_pool("v"))))
    assert s.program().launches[0].private_bytes == x.nbytes
    agrees(s.vectorize("k", width=2), device, ({"x": x}, {"first": x[::-1], "second": 3 * x[::-1]}))
    with pytest.raises(lw.IllegalStep):
        s.fuse("j", "k")


def test_aliased_temporaries_of_unknown_type(device):
    statements = ["<> u[i] = x[i]", "<> v[k] = 3*x[k]", "first[j] = u[5 - j]", "second[l] = v[5 - l]"]
    s = schedule("{[i,j,k,l]: 0<=i,j,k,l<6}", statements, dict.fromkeys(["x", "first", "second"], "6"))
    s = lw.Schedule(lp.alias_temporaries(s.kernel, ["u", "v"]))
    agrees(s, device, ({"x": x}, {"first": x[::-1], "second": 3 * x[::-1]}))


def test_reading_bytes_as_another_type_is_refused():
    pool = lp.TemporaryVariable("pool", np.float32, (6,), lp.AddressSpace.PRIVATE)
    views = in_pool("u"), in_pool("v", dtype=np.int32, _base_storage_access_may_be_aliasing=True)
    with pytest.raises(lw.Error, match="v cannot lie in its base_storage pool: one is int32, and the other float32"):
        lw.Schedule(kernel(["u[i] = x[i]", "first[j] = v[j]"], pool, *views)).code()
