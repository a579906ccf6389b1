"""What the default strategy itself costs, in CPU time: python benchmarks/search_overhead.py"""

import itertools
import math
import resource
import statistics
import sys
import time

import loopwright as lw
from loopwright.search.strategies import Point, make_strategy

NAMES = "abcdefghijkl"
PROPOSALS = 40


def huge() -> lw.Space:
    return lw.Space(**dict.fromkeys(NAMES, range(1, 11)))


def chained(holds) -> lw.Space:
    space = huge()
    for first, second in itertools.pairwise(NAMES):
        space = space.where(eval(f"lambda {first}, {second}: holds({first}, {second})", {"holds": holds}))
    return space


def seconds(params: dict[str, int]) -> float:
    return 1 + sum((value - 3 - place % 5) ** 2 for place, value in enumerate(params.values())) / 20


def main() -> None:
    print("From a space of 10^12 combinations to its first four points")
    spaces = {
        "a product of three is bounded": lambda: huge().where(lambda a, b, c: a * b * c <= 400),
        "each divides the next": lambda: chained(lambda first, second: second % first == 0),
        "the product of all is bounded": lambda: huge().where(lambda **p: math.prod(p.values()) <= 4096),
        "each is below the next (empty)": lambda: chained(lambda first, second: first < second),
        "the sum of all is negative (empty)": lambda: huge().where(lambda **p: sum(p.values()) < 0),
    }
    for name, make in spaces.items():
        began = time.process_time()
        try:
            outcome = f"{len(make_strategy('auto', [make()], budget=100).ask(4))} points"
        except lw.Error as error:
            outcome = str(error)[:50]
        print(f"  {name:36}{time.process_time() - began:5.2f} s  {outcome}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"  The process has needed at most {peak:.0f} MB.")

    print(f"One proposal, over {PROPOSALS} in a row")
    space = spaces["a product of three is bounded"]()
    for known in (200, 2000):
        search, costs = make_strategy("auto", [space]), []
        for params in space.sample(known):
            search.tell(Point(0, params), seconds(params))
        for _ in range(PROPOSALS):
            began = time.process_time()
            (point,) = search.ask(1)
            search.tell(point, seconds(point.params))
            costs.append(1e3 * (time.process_time() - began))
        print(f"  after {known:4} trials: mean {statistics.fmean(costs):.0f} ms, at most {max(costs):.0f} ms")


if __name__ == "__main__":
    main()
