"""Library kernels and random schedules under the sanitizers, and on CPUs that this machine need not have."""

import io
import random
import subprocess
from dataclasses import replace

import native_kernels
import numpy as np
import pytest
import toolchains
from native_kernels import first_start
from random_sequences import Runner
from toolchains import COMPILERS, NEON, each

import loopwright as lw
from loopwright.backends import cpu
from loopwright.backends.device import Device
from loopwright.backends.native import compiler

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::loopy.diagnostic.LoopyWarning", "ignore:the domain of"),
]

GPU = Device(name="small GPU", kind="gpu", compute_units=2, vector_bytes=16, warp_size=32, max_group_size=256)
NAMES = ("axpy", "dot", "ger", "gemv", "cauchy", "depthwise-fprop", "dg-diff", "gemm")
SHORT_ON_GPUS = ("dot", "gemv", "cauchy", "dg-diff", "ger")
"""Under the sanitizers, the others' unrolled tiles take over ten seconds each to build."""


def check_at_small_sizes(name, function):
    sizes, rng = lw.kernels.get(name).sizes, random.Random(name)
    for lengths in ([1], [3, 5, 7], [19, 37] if len(sizes) > 1 else [10_007]):
        problem = lw.kernels.get(name, **{size: rng.choice(lengths) for size in sizes})
        inputs = problem.inputs()
        found = function(**inputs)
        for key, exact in problem.reference(**inputs).items():
            np.testing.assert_allclose(found[key], exact, atol=1e-4 * max(1, np.abs(exact).max()), err_msg=str(problem))


@pytest.mark.parametrize(
    ("build", "name", "family"),
    [
        *((f"{COMPILERS[number % 2]}-sanitized", name, "cpu") for number, name in enumerate(NAMES)),
        *((f"{COMPILERS[number % 2]}-sanitized", name, "gpu") for number, name in enumerate(SHORT_ON_GPUS)),
    ],
    indirect=["build"],
)
def test_first_starts_are_clean_under_the_sanitizers(build, name, family, native):
    check_at_small_sizes(name, build(first_start(name, GPU if family == "gpu" else native, family)))


@each("neon")
@pytest.mark.parametrize("name", NAMES)
def test_first_starts_are_right_on_arm(build, name):
    check_at_small_sizes(name, build(first_start(name, NEON)))


@pytest.mark.parametrize(
    ("build", "first"), [("gcc-sanitized", 100), ("clang-sanitized", 120), ("neon", 140)], indirect=["build"]
)
def test_random_steps_on_random_kernels(build, first, native):
    runner, outcomes = Runner(native, io.StringIO(), build=build), []
    for seed in range(first, first + 16):
        print(f"seed {seed}")
        outcomes.append(runner.run(seed))
    assert sum(outcome.startswith("accepted") for outcome in outcomes) >= 10


@each("gcc-sanitized", "clang-sanitized")
@pytest.mark.parametrize(
    ("fault", "report"), [("x[i + 1]", "heap-buffer-overflow"), ("(1 << (i + 30))", "shift exponent")]
)
def test_the_sanitizers_see_a_fault(build, fault, report):
    program = native_kernels.halves(1).program("c")
    function = build.load(replace(program, source=program.source.replace("x[i]", fault)))
    with pytest.raises(AssertionError, match=report):
        function(h=np.ones(4, "f2"), x=np.ones(4, "f4"))


@pytest.mark.parametrize("family", COMPILERS)
@pytest.mark.parametrize(
    ("march", "nbytes", "wanted"),
    [
        ("haswell", 32, ["vmaskmovps", "vmovntps %ymm", "vcvtph2ps", "_ZGVdN8v_expf", "_ZGVdN4v_sin"]),
        ("skylake-avx512", 64, ["{%k", "vmovntps %zmm", "vcvtph2ps", "_ZGVeN16v_expf", "_ZGVeN8v_sin"]),
    ],
    ids=["avx2", "avx512"],
)
def test_code_for_wide_vectors_compiles_on_any_x86(family, march, nbytes, wanted, monkeypatch, tmp_path):
    toolchains.needs(family, "objdump")
    toolchains.needs_x86()
    monkeypatch.setattr(cpu, "cpu_features", frozenset)  # As where the system does not say.
    found, lanes = compiler._described([family, f"-march={march}"]), nbytes // 4
    assert found.vector_bytes == nbytes
    planned = Device(target="c", vector_bytes=nbytes, vector_registers=found.vector_registers)

    def instructions(s):
        (tmp_path / "built.so").write_bytes(found.build(s.code("c")))
        return subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", tmp_path / "built.so"], text=True)

    schedules = [native_kernels.moves(lanes, False), native_kernels.moves(lanes, True), native_kernels.halves(lanes)]
    schedules += [native_kernels.maths("f4", lanes), native_kernels.maths("f8", 8), first_start("cauchy", planned)]
    words = " ".join(" ".join(map(instructions, schedules)).split())
    assert [each for each in wanted if each not in words] == []
    products = [line for line in instructions(first_start("gemm", planned)).splitlines() if "vfmadd" in line]
    assert any(f"%{'zmm' if nbytes == 64 else 'ymm'}" in line for line in products)
