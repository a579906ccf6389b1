"""A kernel in the style that array frameworks generate: each statement has its own loops and a global temporary."""

import loopy as lp
import numpy as np

NODES = 3


def rounds(count, elements="n"):
    """Each round gathers from the last, applies a small matrix and scales. Its statements are gK, mK and sK."""
    domains, lines, args = [], [], []
    for k in range(count):
        last, result = f"y{k - 1}" if k else "u", f"y{k}" if k + 1 < count else "out"
        domains += [f"{{[{x}e{k},{x}i{k}]: 0<={x}e{k}<{elements} and 0<={x}i{k}<{NODES}}}" for x in "gms"]
        domains.append(f"{{[j{k}]: 0<=j{k}<{NODES}}}")
        lines += [
            f"near{k}[ge{k},gi{k}] = {last}[others[ge{k}],gi{k}] - {last}[ge{k},gi{k}] {{id=g{k}}}",
            f"mixed{k}[me{k},mi{k}] = sum(j{k}, d[mi{k},j{k}]*near{k}[me{k},j{k}]) {{id=m{k}}}",
            f"{result}[se{k},si{k}] = 0.25*mixed{k}[se{k},si{k}] + u[se{k},si{k}] {{id=s{k}}}",
        ]
        for name in {f"near{k}", f"mixed{k}", result} - {"out"}:
            shape = lp.symbolic.parse(f"({elements},{NODES})")
            args.append(lp.TemporaryVariable(name, np.float64, shape, address_space=lp.AddressSpace.GLOBAL))
    args.sort(key=lambda temporary: temporary.name)
    args += [
        lp.GlobalArg("u,out", np.float64, f"{elements},{NODES}", offset=lp.auto),
        lp.GlobalArg("d", np.float64, (NODES, NODES)),
        lp.GlobalArg("others", np.int32, f"{elements},"),
    ]
    return lp.make_kernel(domains, lines, [*args, ...], name="rounds", lang_version=(2018, 2))


def rounds_case(count, elements):
    """Inputs, and the right output."""
    rng = np.random.default_rng(count)
    u, d = rng.uniform(-1, 1, (elements, NODES)), rng.uniform(-1, 1, (NODES, NODES))
    others, y = rng.permutation(elements).astype(np.int32), u
    for _ in range(count):
        y = 0.25 * (y[others] - y) @ d.T + u
    return {"u": u, "d": d, "others": others}, y
