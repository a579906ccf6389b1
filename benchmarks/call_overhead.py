"""The microseconds that a call of a tiny kernel takes, until its result is there.

python benchmarks/call_overhead.py [DEVICE ...]
"""

from __future__ import annotations

import sys

import numpy as np
from placement import Place
from timing import alternate

import loopwright as lw


def main(devices: list[str]) -> None:
    problem, calls = lw.kernels.get("axpy", n=64), {}
    inputs = problem.inputs() | {"alpha": 2.0}
    for device in devices:
        place, plain = Place(device), problem.schedule()
        print(place)
        for name, s, given in (
            ("output given", plain, inputs | {"out": np.empty(64, np.float32)}),
            ("new output", plain, inputs),
            ("new output, four work-groups", plain.split("i", 16, outer="g.0"), inputs),
        ):
            calls[f"{device}, {name}"] = call = place.call(s.compile(place.spec), place.put(given))
            call()
    for name, seconds in alternate(calls, rounds=5).items():
        print(f"{name}: {1e6 * seconds:.1f} us")


if __name__ == "__main__":
    main(sys.argv[1:] or ["native"])
