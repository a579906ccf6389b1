"""Faults planted in generated source, which cuda-cpu must report."""

import dataclasses

import numpy as np
import pytest
from stepping import numbers, schedule

import loopwright as lw
from loopwright.backends.call import Compiled
from loopwright.backends.program import Array, Launch, Program


def staged_product():
    s = schedule(
        "{[i, j, k]: 0 <= i, j < 8 and 0 <= k < 16}",
        "c[i, j] = sum(k, a[i, k] * b[k, j])",
        {"a": "8, 16", "b": "16, 8", "c": "8, 8"},
    )
    return s.tag(i="l.1", j="l.0").split("k", 8).prefetch("a", "i,k_inner").prefetch("b", "k_inner,j").program("cuda")


def test_each_barrier_of_a_staged_product_is_missed():
    program, inputs = staged_product(), {"a": numbers(8, 16), "b": numbers(16, 8)}
    np.testing.assert_array_equal(Compiled(program, "cuda-cpu")(**inputs)["c"], inputs["a"] @ inputs["b"])
    parts = program.source.split("__syncthreads();")
    assert len(parts) == 3
    for joints in (("", "__syncthreads();"), ("__syncthreads();", "")):
        source = parts[0] + joints[0] + parts[1] + joints[1] + parts[2]
        with pytest.raises(lw.Error, match=r"a barrier is missing: thread \d+ .* shared memory that thread \d+"):
            Compiled(dataclasses.replace(program, source=source), "cuda-cpu")(**inputs)


def run(body):
    source = f"""extern "C" __global__ void planted(int *out)
    {{
      __shared__ int tile[64];
      const int t = threadIdx.x;
      {body}
    }}"""
    program = Program(
        name="planted",
        target="cuda",
        source=source,
        arguments=(Array(name="out", dtype="int32", shape=("64",), strides=("1",), is_output=True),),
        launches=(Launch(name="planted", arguments=("out",), groups=("2",), items=(64,)),),
    )
    return Compiled(program, "cuda-cpu")()["out"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (t < 63) __syncthreads();", "divergent barrier: thread 0 waits at line 5, and thread 63 does not"),
        ("if (t % 2) __syncthreads();\nelse __syncthreads();", "divergent barrier: thread 0 waits at line 6"),
        ("tile[0] = t;", "a barrier is missing: thread 1 wrote shared memory that thread 0 wrote"),
        ("out[t + blockIdx.x] = 1;", r"thread 63 wrote past the end of 'out', in block \(1, 0, 0\)"),
        ("out[t] = out[t - 1];", "thread 0 read before the start of 'out'"),
        ("tile[t + 1] = 1;", "thread 63 went outside a shared or private array at line 5"),
        ("struct alignas(8) P { int a, b; }; *(P *) &out[1] = P{t, t};", "misaligned address: thread 0 at line 5"),
        ("out[t] = 1 / t;", "thread 0 divided an integer by zero"),
        (
            "if (t < 16) out[t] = __shfl_xor_sync(~0u, t, 1);",
            "divergent shuffle: thread 0 waits at line 5 for thread 16",
        ),
        ("out[t] = nonsense;", "g\\+\\+ refused the CUDA code: kernel.cu:5.*nonsense"),
    ],
)
def test_a_fault_is_named_and_the_process_lives(body, message):
    with pytest.raises(lw.Error, match=message):
        run(body)


def test_equal_writes_and_shuffles_are_no_fault_and_shared_memory_starts_as_rubbish():
    found = run("tile[0] = 5; __syncthreads(); out[t] = tile[0] * __shfl_xor_sync(~0u, t, 3) + tile[1];")
    np.testing.assert_array_equal(found, 5 * (np.arange(64) ^ 3) - 1)
