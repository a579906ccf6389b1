"""The native device as a guest in the user's process: threads, the GIL, forks and the floating-point mode."""

import importlib.util
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import loopy as lp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stepping import numbers, schedule
from toolchains import COMPILERS, each, in_python, needs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning")]


def with_c(text, **shapes):
    """A work-group for each i runs `text`."""
    statement = lp.CInstruction("i", text, assignees=[f"{name}[i]" for name in shapes])
    return schedule("{[i]: 0<=i<n}", [statement], shapes).assume_independent(list(shapes)).tag(i="g.0")


@pytest.fixture(scope="module")
def start():
    """Code that defines `team()`: the sizes that the teams of a kernel's work-groups have. It needs no loopy."""
    program = with_c("int omp_get_num_threads(void); sizes[i] = omp_get_num_threads();", sizes="n").program("c")
    return f"""
import os, signal, sys

def team():
    global function
    from loopwright.backends.call import Compiled
    from loopwright.backends.program import Program

    function = function or Compiled(Program.from_json({program.to_json()!r}), "native")
    print(*set(function(n=99)["sizes"].astype(int)), flush=True)

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

function = None
"""


@each(*COMPILERS)
@pytest.mark.parametrize(("asked", "expected"), [("1", 1), ("5", 5), ("3,2", 3)])
def test_omp_num_threads_sets_the_team(build, start, asked, expected):
    script = f"{start}team()\nfrom loopwright.backends.devices import resolve\nprint(resolve('native').compute_units)"
    assert in_python(script, OMP_NUM_THREADS=asked) == f"{expected}\n{expected}"


@pytest.mark.parametrize("environment", [{}, {"OMP_PROC_BIND": "true"}, {"OMP_NUM_THREADS": "many"}], ids=str)
def test_the_affinity_mask_sets_the_team_and_stays_as_it_was(start, environment):
    for cpus in (sorted(os.sched_getaffinity(0))[-count:] for count in (1, 2)):
        script = f"{start}os.sched_setaffinity(0, {cpus})\nteam()\nprint(sorted(os.sched_getaffinity(0)))"
        assert in_python(script, **environment) == f"{len(cpus)}\n{cpus}"


def test_all_the_work_is_done_where_openmp_gives_fewer_threads(start):
    assert in_python(f"{start}team()", OMP_NUM_THREADS="5", OMP_THREAD_LIMIT="2") == "2"


@each(*COMPILERS)
def test_a_forked_child_works(build, start):
    script = f"{start}in_child(team)\nteam()\nin_child(lambda: (team(), in_child(team)))\nteam()"
    assert in_python(script, OMP_NUM_THREADS="3").split() == ["3", "3", "1", "1", "3"]


def test_a_child_that_is_the_first_to_import_us_works_after_its_parent_used_openmp(start):
    parent = """
import ctypes
work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
ctypes.CDLL("libgomp.so.1").GOMP_parallel(work, None, 3, 0)
assert len(os.listdir("/proc/self/task")) >= 3 and "loopwright" not in sys.modules
"""
    needs("gcc")
    assert in_python(f"{start}{parent}in_child(team)", OMP_NUM_THREADS="3") == "1"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_it_lives_beside_pytorchs_threads_and_in_their_forked_children(start):
    script = f"""{start}
import torch
torch.set_num_threads(2)
assert torch.ones(1 << 22).exp().min() > 2
in_child(team)
team()
assert torch.ones(1 << 22).exp().min() > 2
print(torch.get_num_threads())
"""
    in_child, in_parent, of_pytorch = in_python(script, OMP_NUM_THREADS="3").split()
    assert in_child in ("1", "3")  # Some builds of PyTorch have an OpenMP runtime of their own.
    assert (in_parent, of_pytorch) == ("3", "2")


def test_python_runs_while_a_kernel_does():
    text = """
        int usleep(unsigned);
        volatile float *flag = flags;
        *flag = 1;
        for (int tries = 0; tries < 60000 && *flag == 1; ++tries) usleep(1000);
        *flag += 10;
        """
    function, flags = with_c(text, flags="n").compile("native"), np.zeros(1, "f4")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function, flags=flags)
        while not (flags[0] or running.done()):
            os.sched_yield()
        flags[0] += 1
        assert running.result()["flags"][0] == 12


@each(*COMPILERS)
def test_threads_with_small_stacks_share_a_function_but_not_its_scratch_memory(build):
    statements = "<> row[i] = sum(j, a[i,j])\ny = sum(k, row[k])"
    s = schedule("{[i,j,k]: 0<=i,k<n and 0<=j<50000}", statements, {"a": "n,50000", "y": ""}, np.float64)
    function = build(s.apply(lp.set_temporary_address_space, "row", "global").tag(i="g.0").pack("a", "j"))
    assert function.program.temporaries and function.program.launches[0].private_bytes > 256 << 10
    a = numbers(7, 50000, dtype="f8")
    cases = [a[: 5 + seed % 3] + seed for seed in range(24)]
    before = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda a: function(a=a)["y"], cases))
    finally:
        threading.stack_size(before)
    assert_array_equal(found, [case.sum() for case in cases])


@pytest.mark.parametrize(
    "command", ["gcc", "gcc -ffast-math", "gcc -Ofast", "clang -ffast-math", "clang -ffp-model=fast"]
)
def test_the_floating_point_mode_is_left_alone(command):
    needs(command.split()[0])
    s = schedule("{[i]: 0<=i<n}", "y[i] = x[i] / 2 if x[i] == x[i] else 1", {"x": "n", "y": "n"}).tag(i="g.0")
    script = f"""
import numpy as np
from loopwright.backends.call import Compiled
from loopwright.backends.program import Program

x = np.array([4] * 99 + [0x7FC00000], "u4").view("f4")
y = Compiled(Program.from_json({s.program("c").to_json()!r}), "native")(x=x)["y"]
print(*set(y[:99].view("u4")), y[99], *set((x[:99] / 2).view("u4")))
"""
    assert in_python(script, CC=command, OMP_NUM_THREADS="2") == "2 1.0 2"
