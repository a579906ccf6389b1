"""Check that time grows with the work, and memory with the arrays: each kernel at its default size and ten times that.

    python benchmarks/library_scaling.py [KERNEL ...]

The code is the first starting point for the default size, unchanged. The kernel's largest size is the one that grows.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from placement import Place
from timing import alternate

import loopwright as lw
from loopwright.backends.arguments import temporary_bytes
from loopwright.backends.program import Array
from loopwright.backends.sizes import shape_of


def runner(function: Any, sizes: dict[str, int], place: Place) -> Any:
    """A call on arrays of constants, a different one in each, so that no Cauchy term divides by zero."""
    values: dict[str, Any] = {}
    for number, argument in enumerate(function.program.arguments, 1):
        if isinstance(argument, Array):
            values[argument.name] = np.full(shape_of(argument, sizes), number, argument.dtype)
        else:
            values[argument.name] = sizes.get(argument.name, number)
    call = place.call(function, place.put(values))
    call()
    return call


def main(names: list[str]) -> None:
    place = Place("native")
    device = place.device
    print(
        "| Kernel | Tenfold | ms | ms at tenfold | Time over work | Scratch bytes | At tenfold |\n" + "| --- " * 7 + "|"
    )
    for name in names or lw.kernels.catalog():
        usual = lw.kernels.get(name)
        axis = max(usual.sizes, key=usual.sizes.__getitem__)
        large = lw.kernels.get(name, **{axis: 10 * usual.sizes[axis]})
        plain, recipe = usual.schedule(device), usual.recipes(device)[0]
        function = recipe.schedule(plain, **recipe.starts(plain)[0]).compile()
        problems = {"usual": usual, "large": large}
        times = alternate({key: runner(function, dict(p.sizes), place) for key, p in problems.items()})
        growth = times["large"] / times["usual"] * usual.flops / large.flops
        scratch = (str(sum(temporary_bytes(function.program, p.sizes).values())) for p in problems.values())
        cells = [f"`{name}`", axis, *(f"{1e3 * seconds:.3g}" for seconds in times.values()), f"{growth:.2f}", *scratch]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except lw.Error as error:
        sys.exit(f"error: {error}")
