"""The pairs of accesses to one variable that have to be looked at. A long kernel has millions, most of them alike."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from loopwright.ir.linear import is_integer
from loopwright.transforms.legality.timeline import Timeline, Touch

_FEW = 16


def conflicting(
    line: Timeline, touches: Sequence[Touch], more: Callable[[Touch], Hashable] | None = None
) -> Iterator[tuple[Touch, Touch]]:
    """Ordered pairs of which one writes, less some that plainly never meet or that others stand for.

    `more` gives whatever else the caller's verdict depends on, apart from which of the two comes first.
    """
    groups = [touches] if len(touches) <= _FEW else [_thinned(line, each, more) for each in _by_element(touches)]
    pairs = (pair for group in groups for pair in itertools.product(group, repeat=2))
    return ((one, other) for one, other in pairs if one.access.is_write or other.access.is_write)


def description(line: Timeline, touch: Touch) -> Hashable:
    """All that an Event knows of an access, except its turn."""
    insn, place = touch.insn, line.places[touch.insn.id]
    around = insn.within_inames, frozenset(insn.reduction_inames()), place.path, place.launch, place.barriers
    return touch.access, touch.update, touch.is_atomic, line.repeats(touch), around


def _by_element(touches: Sequence[Touch]) -> list[list[Touch]]:
    """Apart by the axes along which every subscript is a number."""
    indices = [touch.access.index if touch.access.is_exact else () for touch in touches]
    axes = [at for at, column in enumerate(zip(*indices, strict=False)) if all(map(is_integer, column))]
    groups = defaultdict(list)
    for touch, index in zip(touches, indices, strict=True):
        groups[tuple(index[at] for at in axes)].append(touch)
    return list(groups.values())


def _thinned(line: Timeline, touches: Sequence[Touch], more: Callable[[Touch], Hashable] | None) -> list[Touch]:
    """Of the statements that use the variable in the same way, the first and the last. They come before and after all
    that any of the others does."""
    uses, alike = defaultdict(list), defaultdict(list)
    for touch in sorted(touches, key=line.rank):
        uses[touch.insn.id].append(touch)
    for own in uses.values():
        alike[tuple((description(line, touch), more and more(touch)) for touch in own)].append(own)
    return [touch for run in alike.values() for own in (run if len(run) < 3 else (run[0], run[-1])) for touch in own]
