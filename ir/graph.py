"""Which values flow into which, over all the statements of a kernel."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import TypeVar

import loopy as lp
from pytools.graph import compute_sccs, reverse_graph

from loopwright.ir.statements import Instruction

Node = TypeVar("Node")


def reached(edges: Mapping[Node, Collection[Node]], starts: Iterable[Node]) -> frozenset[Node]:
    """`starts`, and all that `edges` lead to from them."""
    found = set(starts)
    pending = list(found)
    for name in pending:
        pending += (new := frozenset(edges.get(name, ())) - found)
        found |= new
    return frozenset(found)


class Flow:
    """The graph of a kernel's variables, with an edge from each to those that its writers read."""

    def __init__(self, knl: lp.LoopKernel) -> None:
        writers = defaultdict(list)
        for insn in knl.instructions:
            for name in dict.fromkeys(insn.assignee_var_names()):
                writers[name].append(insn)
        self.writers: dict[str, list[Instruction]] = dict(writers)
        self._reads = {
            name: frozenset().union(*(insn.read_dependency_names() for insn in insns))
            for name, insns in writers.items()
        }

    def sources(self, names: Iterable[str]) -> frozenset[str]:
        """`names`, and every variable that flows into one of them."""
        return reached(self._reads, names)

    def users(self, names: Iterable[str]) -> frozenset[str]:
        """`names`, and every variable that one of them flows into."""
        return reached(reverse_graph(self._reads), names)

    @cached_property
    def cycles(self) -> dict[str, frozenset[str]]:
        """For each written variable, those that it both comes from and flows into, and itself. Sources come first."""
        graph = {name: sorted(filter(self._reads.__contains__, reads)) for name, reads in self._reads.items()}
        return {name: members for group in compute_sccs(graph) for members in [frozenset(group)] for name in group}
