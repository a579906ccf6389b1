"""Ranking variants at given sizes. Exported modules carry a copy.

A selector is plain data:

- ``trees``: each a list of nodes, the root first. A fork is ``{"size", "at_most", "then", "else"}``, and a leaf is
  ``{"speeds": [...]}``, with each variant's speed in thousandths of the best, were no compute unit idle.
- ``grids``: for each variant, the formulas for the work-groups of its main launch.
- ``known``: ``{"sizes", "variant"}`` for each size that was timed, on a device with ``units`` compute units.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Evaluate = Callable[[str, Mapping[str, int]], int]

MAGNIFIED = 1024


def busy_share(grid: Sequence[str], sizes: Mapping[str, int], units: int, evaluate: Evaluate) -> float:
    """The share of the compute units' time that a launch fills. Few or unequal work-groups leave some idle."""
    magnified = {name: MAGNIFIED * value for name, value in sizes.items()}
    count, work, largest = 1, 1.0, 1.0
    for formula in grid:
        groups = max(1, evaluate(formula, sizes))
        blocks = evaluate(formula, magnified) / MAGNIFIED  # With the last block as the fraction that it is.
        if not groups - 1 < blocks <= groups:
            blocks = groups
        count, work, largest = count * groups, work * blocks, largest * min(1.0, blocks)
    waves = (count + units - 1) // units
    return work / (units * max(largest, waves * work / count))


def rank(selector: Mapping[str, Any], sizes: Mapping[str, int], units: int, evaluate: Evaluate) -> list[int]:
    """Every variant's number, the one expected to be fastest first."""
    speeds = [1] * len(selector["grids"])
    for tree in selector["trees"]:
        node = tree[0]
        while "speeds" not in node:
            node = tree[node["then"] if sizes[node["size"]] <= node["at_most"] else node["else"]]
        speeds = [total + speed for total, speed in zip(speeds, node["speeds"], strict=True)]
    scores = [
        speed * busy_share(grid, sizes, units, evaluate) for speed, grid in zip(speeds, selector["grids"], strict=True)
    ]
    for known in selector["known"] if units == selector["units"] else ():
        if all(sizes[name] == value for name, value in known["sizes"].items()):
            scores[known["variant"]] = float("inf")
    return sorted(range(len(scores)), key=lambda number: -scores[number])
