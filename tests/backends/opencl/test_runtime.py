import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl.array as cla
import pytest
from handmade import AXPY, FLIPS, on, vector
from numpy.testing import assert_array_equal

from loopwright.backends.call import Compiled
from loopwright.backends.device import Device
from loopwright.backends.devices import open_runtime
from loopwright.backends.opencl.build import build_options, compiled_at_launch
from loopwright.backends.opencl.runtime import _ticks
from loopwright.backends.program import NARROW_INDEX_MACRO, Launch, Program
from loopwright.backends.runtime import VIEW_ALIGNMENT
from loopwright.common.errors import BuildError, DeviceError

pytestmark = pytest.mark.devices("opencl")


@pytest.fixture
def runtime(device):
    return open_runtime(device)


@pytest.mark.devices("native", "opencl")
def test_a_bound_program_runs_on_views_and_is_timed(runtime):
    whole, copied = runtime.allocate(2 * VIEW_ALIGNMENT), runtime.allocate(20)
    u = np.arange(5, dtype=np.int32)
    runtime.write(whole, u, VIEW_ALIGNMENT)
    sizes, view = {"n": 5, "steps": 3}, runtime.view(whole, VIEW_ALIGNMENT, 20)
    flips = on(runtime.device, FLIPS)
    run = runtime.bind(flips, {"u": view, **sizes}, runtime.build(flips, sizes))
    assert 0 < run() < 60
    runtime.copy(copied, view, 20)
    runtime.read(copied, u[:4], 4)
    assert_array_equal(u[:4], [6, 5, 4, 3])


@pytest.mark.devices("native", "opencl")
def test_empty_and_oversized_buffers(runtime):
    empty = runtime.view(runtime.allocate(VIEW_ALIGNMENT), VIEW_ALIGNMENT, 0)
    runtime.write(empty, np.zeros(0))
    runtime.read(empty, np.zeros(0))
    is_native = runtime.device.target == "c"  # Its launches are inside the function that is timed.
    seconds = runtime.bind(on(runtime.device, FLIPS), {"u": empty, "n": 0, "steps": 1})()
    assert 0 <= seconds < 60 if is_native else seconds == 0
    message = f"{1 << 60} bytes cannot be allocated" if is_native else f"needs {1 << 60} bytes, the limit"
    with pytest.raises(DeviceError, match=message):
        runtime.allocate(1 << 60)


def test_a_build_leaves_nothing_to_compile(runtime, tmp_path):
    """One process builds, and another adds nothing to PoCL's cache by running. No generic version is made."""
    if not runtime.device.driver.startswith("PoCL"):
        pytest.skip("only PoCL compiles at the first launch")
    start = f"""
from pathlib import Path
from loopwright.backends.device import Device
from loopwright.backends.devices import open_runtime
from loopwright.backends.program import Program
runtime, program = open_runtime({runtime.device!r}), Program.from_json({FLIPS.to_json()!r})
for n in (5, 70000):  # PoCL has separate code for large grids.
"""
    build = """
    Path(f"{n}.bin").write_bytes(runtime.build(program, dict(n=n, steps=1)))
"""
    run = """
    run = runtime.bind(program, dict(u=runtime.allocate(4 * n), n=n, steps=1), Path(f"{n}.bin").read_bytes())
    before = set(Path("cache").rglob("*.so"))
    run()
    assert before and set(Path("cache").rglob("*.so")) == before
"""
    environment = os.environ | {"POCL_CACHE_DIR": str(tmp_path / "cache")}
    for script in (build, run):
        subprocess.run([sys.executable, "-c", start + script], cwd=tmp_path, env=environment, check=True)
    assert not any((tmp_path / "cache").rglob("0-0-0"))


def test_a_first_runs_time_leaves_out_only_the_waits_for_pocls_compiler():
    pocl, sizes = Device(driver="PoCL 3.0"), {"n": 5, "steps": 2}
    with_barrier = replace(FLIPS, source=f"{FLIPS.source}// barrier")
    assert compiled_at_launch(FLIPS, pocl, sizes) == compiled_at_launch(with_barrier, Device(), sizes) == set()
    assert (pauses := compiled_at_launch(with_barrier, pocl, sizes)) == {0, 1}
    spans = [(500, 510), (900, 910), (912, 922), (925, 935)]
    events = [SimpleNamespace(profile=SimpleNamespace(start=start, end=end)) for start, end in spans]
    assert [_ticks(events, each) for each in (pauses, set())] == [45, 435]


def test_what_a_build_gives_for_code_with_barriers_runs(runtime):
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"
    program = replace(FLIPS, source=FLIPS.source.replace("  scratch[get_group", f"{barrier} scratch[get_group"))
    u, sizes = np.arange(5, dtype=np.int32), {"n": 5, "steps": 1}
    runtime.write(buffer := runtime.allocate(u.nbytes), u)
    runtime.bind(program, {"u": buffer, **sizes}, runtime.build(program, sizes))()
    runtime.read(buffer, u)
    assert_array_equal(u, [4, 3, 2, 1, 0])


@pytest.mark.devices("native", "opencl")
def test_a_cpu_works_in_the_memory_of_numpy_arrays(runtime):
    u = np.arange(6, dtype=np.int32)
    borrowed = runtime.borrow(u[1:].view(np.uint8), True)
    if runtime.device.kind != "cpu":
        assert borrowed is None
        return
    runtime.bind(on(runtime.device, FLIPS), {"u": borrowed, "n": 5, "steps": 1})()
    assert_array_equal(u, [0, 5, 4, 3, 2, 1])


def test_a_large_new_output_holds_its_values(runtime):
    x = cla.to_device(runtime.queue, np.arange(1 << 21, dtype=np.float32))
    assert_array_equal(Compiled(AXPY)(alpha=2, x=x, y=x)["out"].get(), 3 * x.get())


@pytest.mark.devices("native", "opencl")
def test_warnings_are_silent_and_errors_name_the_fault(runtime, capfd, recwarn):
    axpy = on(runtime.device, AXPY)
    runtime.build(replace(axpy, source=f"#warning loud {os.urandom(8).hex()}\n{axpy.source}"), {"n": 1})
    assert (capfd.readouterr().err, list(recwarn)) == ("", [])
    fault = ".beta. undeclared" if runtime.device.driver.startswith("gcc") else "undeclared identifier 'beta'"
    with pytest.raises(BuildError, match=f"compiler refused the code: .*{fault}"):
        runtime.build(replace(axpy, source=axpy.source.replace("alpha *", "beta *")), {"n": 1})


def test_narrow_indices_are_for_gpus_and_small_arrays():
    def is_narrow(kind, n):
        return f"-D{NARROW_INDEX_MACRO}" in build_options(AXPY, Device(kind=kind), {"n": n})

    assert (is_narrow("gpu", 1000), is_narrow("gpu", 2**31 - 1), is_narrow("cpu", 1000)) == (True, False, False)


@pytest.mark.parametrize("items", [1, 64])
def test_all_the_private_memory_on_offer_can_be_used(device, items):
    length = min(device.private_bytes // items, device.item_private_bytes or 1 << 24) // 4
    source = f"""
__kernel void fill(__global int *out)
{{
  int held[{length}];
  for (int i = 0; i < {length}; ++i) held[i] = i + get_local_id(0);
  barrier(CLK_GLOBAL_MEM_FENCE);
  out[get_global_id(0)] = held[out[get_global_id(0)]];
}}
"""
    launch = Launch(name="fill", arguments=("out",), groups=("1",), items=(items,), private_bytes=4 * length)
    out = vector("out", "int32", str(items), is_input=True, is_output=True)
    program = Program(name="fill", target="opencl", source=source, arguments=(out,), launches=(launch,))
    result = Compiled(program, device)(out=np.full(items, length - 1, np.int32))["out"]
    assert_array_equal(result, length - 1 + np.arange(items))
