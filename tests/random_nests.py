"""Random affine loop nests whose iterations depend on one another, as a loopy kernel and as plain Python.

The arithmetic wraps around in 32 bits and seldom commutes, so any two iterations that change places show.
"""

import itertools
import re

import loopy as lp
import numpy as np
from random_data import Sample

MARGIN = 2
"""Subscripts reach this far to either side of a loop."""
RANKS = {"a": 2, "b": 2, "x": 1, "y": 1}
LENGTH = f"n + m + {2 * MARGIN + 1}"


class Nests(Sample):
    def inputs(self, sizes, data, seed):
        rng, length = np.random.default_rng(seed), eval(self.length, dict(sizes))
        return {name: rng.integers(0, 2**32, (length,) * RANKS[name], np.uint32) for name in self.dtypes}

    def evaluate(self, sizes, inputs):
        scope = {name: value.astype(object) for name, value in inputs.items()} | sizes | {"row": {}}
        exec(self.python, scope)
        return {name: scope[name].astype(np.uint32) for name in inputs}


class _Writer:
    def __init__(self, rng):
        self.rng, self.around, self.numbers = rng, [], itertools.count()
        self.domains, self.lines, self.python, self.orders, self.temporaries = [], [], [], set(), {}

    def loop(self, first, stop):
        """Yields its name once, while the loop is open."""
        iname = f"{'ijkl'[len(self.around)]}{next(self.numbers)}"
        # loopy finds a domain's parents only through the loop just around it.
        parent = (
            f" and {self.around[-1]} >= 0" * any(i in f"{first} {stop}" for i in self.around) if self.around else ""
        )
        self.domains.append(f"{{[{iname}]: {first} <= {iname} < {stop}{parent}}}")
        self._line(f"for {iname}", f"for {iname} in range({first}, {stop}):")
        self.around.append(iname)
        self.orders.add(tuple(self.around))
        yield iname
        self.around.pop()
        self.lines.append("end")

    def _line(self, loopy, python):
        self.lines.append(loopy)
        self.python.append("    " * len(self.around) + python)

    def assign(self, target, value, condition=None):
        if target in ("s", "t") or target.startswith("row["):
            name = target.partition("[")[0]
            shape, space = (LENGTH, lp.AddressSpace.GLOBAL) if name == "row" else ((), lp.auto)
            self.temporaries[name] = lp.TemporaryVariable(name, np.uint32, shape, space)
        python = f"{target} = ({value}) % 2**32"
        if condition:
            self._line(f"if {condition}\n{target} = {value}\nend", f"if {condition}: {python}")
        else:
            self._line(f"{target} = {value}", python)

    def element(self, name, loops, reach=0):
        return f"{name}[{', '.join(f'{i} + {MARGIN + self.rng.randint(-reach, reach)}' for i in loops)}]"

    def mixed(self, *terms):
        return " + ".join(f"{self.rng.choice([1, 3, 5])}*{term}" for term in terms)

    def stencil(self):
        """Sweeps inside a time loop, from array to array or in place."""
        rng = self.rng
        names = rng.choice(["xy", "ab"])
        for time in self.loop(0, "m"):
            for sweep in range(rng.choice([1, 2, 2, 3])):
                if names == "ab" and rng.random() < 0.2:
                    for j in self.loop(0, "n"):
                        self.assign(f"a[{MARGIN}, {j} + {MARGIN}]", self.mixed(self.element("x", [time]), j))
                source = names[(sweep + (rng.random() < 0.7)) % 2]
                self._sweep(names[sweep % 2], source, [])

    def _sweep(self, target, source, loops):
        rng = self.rng
        if len(loops) < RANKS[target]:
            for iname in self.loop(rng.choice([0, 1]), rng.choice(["n", "n - 1"])):
                self._sweep(target, source, [*loops, iname])
            return
        value = self.mixed(*(self.element(source, loops, rng.choice([1, 1, 2])) for _ in range(rng.randint(1, 3))))
        if "t" not in self.temporaries and rng.random() < 0.2:
            self.assign("t", value)
            value = "t*t + t"
        element = self.element(target, loops)
        self.assign(element, f"3*{element} + {value}")

    def elimination(self):
        """Each element takes in the products of some that are finished, and is then finished itself."""
        rng = self.rng
        has_scalar, is_turned = rng.random() < 0.3, rng.random() < 0.5
        for i in self.loop(0, "n"):
            for is_upper in [False, True][: rng.choice([1, 2])]:
                for j in self.loop(*((i, "n") if is_upper else (0, i))):
                    element = self.element("a", [i, j])
                    total = "s" if has_scalar else element
                    if has_scalar:
                        self.assign("s", element)
                    for k in self.loop(0, i if is_upper else j):
                        other = self.element("a", [j, k] if is_turned and not is_upper else [k, j])
                        self.assign(total, f"{total} + {self.element('a', [i, k])}*{other}")
                    self.assign(element, f"3*{total} + {self.element('b' if is_upper else 'a', [j, j])}")

    def scratch_rows(self):
        for i in self.loop(0, "m"):
            for j in self.loop(0, "n"):
                self.assign(f"row[{j}]", self.mixed(self.element("a", [i, j], 1), self.element("x", [j])))
            for j in self.loop(0, "n"):
                self.assign(self.element(self.rng.choice("ab"), [i, j]), self.mixed(f"row[{j}]", f"row[n - 1 - {j}]"))

    def tree(self):
        """Any loops and any subscripts."""
        rng, around = self.rng, list(self.around)
        ends = [(0, "n"), (0, "m"), (1, "n"), (0, 3)]
        ends += [each for i in around for each in [(0, i), (i, "n"), (f"{i} + 1", "n"), (0, f"{i} + 1")]]
        first, stop = rng.choice(ends[:3] if not around else ends)
        for _ in self.loop(first, stop):
            for _ in range(rng.choice([1, 1, 2, 2, 3]) if len(self.lines) < 10 else 1):
                self.tree() if len(self.around) < 3 and rng.random() < 0.75 - 0.15 * len(self.around) else self._any()

    def _any(self):
        rng = self.rng

        def element(reach):
            name = rng.choice("aabxy")
            loops = self.around[-RANKS[name] :] if rng.random() < 0.6 else []
            return self.element(
                name, loops if len(loops) == RANKS[name] else rng.choices(self.around, k=RANKS[name]), reach
            )

        target, terms = element(0), [element(rng.choice([0, 1])) for _ in range(rng.randint(1, 2))]
        terms += [rng.choice(self.around)] * (rng.random() < 0.15)
        if rng.random() < 0.2:
            self.assign("s", self.mixed(*terms))
            terms = ["s", "s*s"]
        one, other = rng.choices([*self.around, "2"], k=2)
        condition = f"{self.around[-1]} {rng.choice(['<', '!=', '>='])} {other}" if one == "2" != other else None
        self.assign(target, f"{rng.choice(['', '3*'])}{target} + {self.mixed(*terms)}", condition)


def nests(rng):
    writer = _Writer(rng)
    rng.choices([writer.stencil, writer.elimination, writer.scratch_rows, writer.tree], [5, 2, 1, 6])[0]()
    arrays = [lp.GlobalArg(name, np.uint32, ",".join([LENGTH] * rank), is_input=True) for name, rank in RANKS.items()]
    data = [*arrays, lp.ValueArg("n,m", np.int32), *writer.temporaries.values()]
    assumed = " and ".join(f"{size} >= 0" for size in "mn" if re.search(rf"\b{size}\b", "".join(writer.domains)))
    options = {"seq_dependencies": True, "assumptions": assumed, "lang_version": (2018, 2)}
    unit = lp.make_kernel(writer.domains, "\n".join(writer.lines), data, **options)
    unit = unit.with_kernel(unit.default_entrypoint.copy(loop_priority=frozenset(o for o in writer.orders if o[1:])))
    python, dtypes = "\n".join(writer.python), dict.fromkeys(RANKS, np.dtype(np.uint32))
    return Nests(unit, python, python, "integer", dtypes, ["n", "m"], LENGTH, [], set(), 0)
