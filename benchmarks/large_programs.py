"""How tuning scales with a program's statements: python benchmarks/large_programs.py [--statements 100 1000]

`nests` gives each statement its own loops and a global temporary, as pytato does, and repeats itself. `unlike` has
other constants in every statement, so that no two regions have one shape. `one_loop` is a chain of scalars in one loop.
Each search starts with an empty store, and its winner is compared with NumPy.
"""

import argparse
import functools
import time
import warnings

import loopy as lp
import numpy as np

import loopwright as lw

ELEMENTS, NODES, POINTS = 8000, 8, 100_000


def nests(count: int, weight=lambda k: 0.1 * (k % 7 + 1)):
    rng = np.random.default_rng(0)
    u, d = rng.uniform(-1, 1, (ELEMENTS, NODES)), rng.uniform(-0.5, 0.5, (NODES, NODES))
    w, others = rng.uniform(-1, 1, ELEMENTS), rng.permutation(ELEMENTS).astype(np.int32)
    names, values, domains, lines = ["u"] * 3, [u] * 3, [], []
    for k in range(count):
        (b, _, a), (y, _, x), at, c = names[-3:], values, f"[e{k},i{k}]", weight(k)
        if k % 5 == 1:
            text, value = f"{c}*sum(j{k}, d[i{k},j{k}]*{a}[e{k},j{k}])", c * x @ d.T
            domains.append(f"{{[j{k}]: 0<=j{k}<{NODES}}}")
        elif k % 10 == 3:
            text, value = f"{c}*({a}[others[e{k}],i{k}] - {a}{at})", c * (x[others] - x)
        elif k % 5 == 4:
            text, value = f"{a}{at} + u{at} if u{at} > 0 else {c}*{b}{at}", np.where(u > 0, x + u, c * y)
        else:
            text, value = f"{c}*{a}{at} + 0.25*{b}{at}*w[e{k}]", c * x + 0.25 * y * w[:, None]
        names.append(f"t{k}" if k + 1 < count else "out")
        values = [*values[1:], value]
        domains.append(f"{{[e{k},i{k}]: 0<=e{k}<{ELEMENTS} and 0<=i{k}<{NODES}}}")
        lines.append(f"{names[-1]}{at} = {text}")
    inputs, space = {"u": u, "d": d, "w": w, "others": others}, lp.AddressSpace.GLOBAL
    args = [lp.GlobalArg(name, array.dtype, array.shape) for name, array in {**inputs, "out": u}.items()]
    args += [lp.TemporaryVariable(name, u.dtype, u.shape, address_space=space) for name in names[3:-1]]
    return lp.make_kernel(domains, lines, args, lang_version=(2018, 2)), inputs, values[-1]


def one_loop(count: int):
    x = value = np.random.default_rng(0).uniform(-1, 1, POINTS)
    lines = ["for i", "<> t0 = x[i]"]
    for k in range(1, count - 1):
        lines.append(f"<> t{k} = 0.75*t{k - 1} - {k % 5 + 0.5}*x[i]")
        value = 0.75 * value - (k % 5 + 0.5) * x
    lines += [f"out[i] = t{count - 2}", "end"]
    return lp.make_kernel("{[i]: 0<=i<n}", "\n".join(lines), lang_version=(2018, 2)), {"x": x}, value


SHAPES = {"nests": nests, "unlike": functools.partial(nests, weight=lambda k: 0.5 + k / 2**14), "one_loop": one_loop}


def measure(shape: str, count: int, device: str | None, limit: float) -> str:
    knl, inputs, expected = SHAPES[shape](count)
    began, right = time.monotonic(), []

    def progress(now) -> None:
        right.extend([time.monotonic() - began] * (now.best is not None))

    result = lw.tune(knl, inputs=inputs, device=device, time_limit=limit, store=False, progress=progress)
    elapsed = time.monotonic() - began
    np.testing.assert_allclose(result.best(**inputs)["out"], expected, rtol=1e-9, atol=1e-9)
    seconds = "".join(f"{each:11.1f} s" for each in (result.time_spent["setup"], right[0], elapsed))
    return f"{shape:10}{count:10}{seconds}{len(result.trials):12}{result.speedup() or float('nan'):10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--statements", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--device")
    parser.add_argument("--time-limit", type=float, default=60)
    options = parser.parse_args()
    warnings.simplefilter("ignore", lp.diagnostic.LoopyWarning)
    lw.tune(one_loop(4)[0], sizes={"n": 8}, inputs={"x": np.ones(8)}, device=options.device, budget=1, store=False)
    print(f"{'shape':10}{'statements':>10}{'set-up':>13}{'first right':>13}{'in all':>13}{'candidates':>12}  speed-up")
    for shape in options.shapes:
        for count in options.statements:
            print(measure(shape, count, options.device, options.time_limit), flush=True)


if __name__ == "__main__":
    main()
