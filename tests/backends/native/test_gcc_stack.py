"""A kernel on whose private array GCC 12 crashes, if it may keep that below the stack pointer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from toolchains import needs

SCRIPT = """
import numpy as np
from stepping import schedule

statements = "h[idx[j]] = h[idx[j]] + y[j]*y[j]\\ntop[j], at[j] = argmax((k, l), w[2*k, j] + 1 + y[l+1], 100*k + l)"
shapes = {"h,y,top": "36", "w": "36,36", "idx,at": ("36", np.int32)}
s = schedule("{[j,k,l]: 0<=j,k,l<7}", statements, shapes, seq_dependencies=True).prefetch("y", "j")
s = s.private_copies("h", "j", atomic=True, pad=1).tag(j="l.0").buffer("h").prefetch("idx", "j")
h, y, w = np.zeros(36, "f4"), np.full(36, 2, "f4"), np.ones((36, 36), "f4")
print(s.compile("native")(h=h, y=y, w=w, idx=np.zeros(36, "i4"))["h"][0])
"""


@pytest.mark.slow
def test_a_private_array_is_as_aligned_as_gcc_takes_it_to_be():
    needs("gcc")
    command, environment = [sys.executable, "-c", SCRIPT], os.environ | {"CC": "gcc"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, check=False)
    assert (done.returncode, done.stdout.split()) == (0, [b"28.0"]), done.stderr
