"""For how long the values in a temporary are needed."""

import pymbolic.primitives as p

from loopwright.ir.linear import is_integer
from loopwright.ir.loops import is_fresh
from loopwright.ir.variables import shape_of
from loopwright.transforms.legality.events import Event, compared, precedes, same_copy, where
from loopwright.transforms.legality.timeline import Timeline


def lifetime(line: Timeline, name: str) -> frozenset[str]:
    """The loops in whose every iteration a variable starts afresh, so that no value passes between iterations."""
    if name not in line.knl.temporary_variables:
        return frozenset()
    around = line.around(name)
    if not around or is_fresh(line.knl, name):
        return around
    path = [iname for iname in line.places[line.touches[name][0].insn.id].path if iname in around]
    rest = around.difference(path)
    for loops in (*(rest.union(path[:depth]) for depth in range(len(path), 0, -1)), rest):
        if loops and _is_filled_within(line, name, loops):
            return loops
    return frozenset()


def _is_filled_within(line: Timeline, name: str, loops: frozenset[str]) -> bool:
    """Whether each element that is read is sure to have been written earlier in the same iteration of `loops`."""
    shape = shape_of(line.knl, name) or ()
    writes = [Event(line, touch, "w") for touch in line.touches[name] if touch.access.is_write]
    for read in (Event(line, touch, "r") for touch in line.touches[name] if not touch.access.is_write):
        element = [p.Variable(f"<axis {at}>") for at in range(len(shape))]
        known = [p.Comparison(at, "==", read.element[n,]) for n, at in enumerate(element) if (n,) in read.element]
        for at, length in zip(element, shape, strict=True):
            known += [p.Comparison(at, ">=", 0), *([p.Comparison(at, "<", length)] if is_integer(length) else [])]
        unserved = read.region & where(*known)
        for write in writes:
            if write.is_certain and len(write.element) == len(element):
                same = [p.Comparison(at, "==", write.element[n,]) for n, at in enumerate(element)]
                ties = (*same, *compared(write, "==", read, sorted(loops)), same_copy(write, read))
                served = write.region & where(*ties, precedes(write, read))
                unserved -= served.without([n for n in served.all_names if n.endswith("#w")])
        if not unserved.is_empty:
            return False
    return True
