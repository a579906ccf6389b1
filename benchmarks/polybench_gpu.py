"""Check the first plan for a GPU of each of PolyBench's algorithms, with no GPU.

It is planned for the benchmark's sizes and compiled by NVRTC. Then it runs on `cuda-cpu` at small sizes, beside the
plain loops on `native`.
"""

import dataclasses
import sys

import numpy as np
from command_line import parser_for
from loop_nests_source import Loops
from polybench import TABLE

import loopwright as lw
from loopwright.backends.cuda import nvrtc
from loopwright.kernels.planning.derived import derive


def shrunk(loops: Loops) -> Loops:
    """With odd sizes that keep their order."""
    least = 7 if max(map(len, loops.shapes.values())) > 2 else 53
    ascending = sorted(loops.sizes, key=loops.sizes.__getitem__)  # Gram-Schmidt needs more rows than columns.
    sizes = {name: 3 if name == "steps" else least + 6 * at for at, name in enumerate(ascending)}
    return dataclasses.replace(loops, sizes=sizes)


def is_right(loops: Loops, s: lw.Schedule, device: str) -> bool:
    given = {name: values for name, values in loops.arrays().items() if name not in loops.temporaries}
    functions = lw.Schedule(loops.kernel()).compile("native"), s.compile(device)
    expected, found = (f(**{name: x.copy() for name, x in given.items()}, **loops.sizes) for f in functions)
    tolerance = {"float64": 1e-9, "float32": 1e-4}.get(loops.dtype.name, 0)
    return all(np.linalg.norm(found[name] - x) <= tolerance * np.linalg.norm(x) for name, x in expected.items())


def main() -> None:
    parser = parser_for(__doc__, TABLE, searches=False)
    parser.add_argument("--profile", default="sm_80")
    options = parser.parse_args()
    print("| Loops | First plan | Functions | On `cuda-cpu` |\n|---|---|---|---|")
    verdicts = []
    for loops in map(TABLE.__getitem__, options.rows or TABLE):
        plain = lw.Schedule(loops.kernel(), loops.sizes, options.profile)
        recipe, functions = derive(plain)[0], 0
        try:
            s = recipe.schedule(plain, **recipe.starts(plain)[0])
            nvrtc.build(s.program("cuda"), plain.device, loops.sizes)
            functions = len(s.program("cuda").functions)
            verdicts.append("right" if is_right(shrunk(loops), s, "cuda-cpu") else "wrong")
        except lw.Error as error:
            verdicts.append(str(error).partition("\n")[0])
        print(f"| {loops.name} | {recipe.name} | {functions} | {verdicts[-1]} |", flush=True)
    sys.exit(set(verdicts) != {"right"})


if __name__ == "__main__":
    main()
