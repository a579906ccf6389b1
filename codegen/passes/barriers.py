"""Put a barrier wherever work-items of one group hand data to each other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import loopy as lp
import pymbolic.primitives as p
from loopy.kernel.instruction import AtomicUpdate
from pytools import memoize_method

from loopwright.codegen.passes.tensor_cores import is_on_tensor_cores
from loopwright.common.errors import BuildError
from loopwright.ir.domains import Domains
from loopwright.ir.grid import Grid, id_name
from loopwright.ir.linear import is_integer
from loopwright.ir.loops import Kind, kind_of
from loopwright.ir.nest import Barrier, Loop, Node, Statement, instructions, walk
from loopwright.ir.polyhedra import Region
from loopwright.ir.statements import Access, Instruction, accesses, accumulation, is_atomic
from loopwright.ir.tags import Independent
from loopwright.ir.variables import dtype_of


class _Sharing:
    """Which statements touch the same element from different work-items."""

    def __init__(self, knl: lp.LoopKernel, domains: Domains, grid: Grid, nodes: Sequence[Node]) -> None:
        self._knl, self._domains, self._grid = knl, domains, grid
        # The counters of the host's loops are the same throughout a launch.
        inside = {node.iname for node in walk(nodes) if isinstance(node, Loop)}
        self._varying = {iname for iname in domains.inames if iname in inside or not kind_of(knl, iname).is_ordered}
        # isl would take a float for an integer, and find nothing between 0 and 1.
        scalars = (arg for arg in knl.args if isinstance(arg, lp.ValueArg))
        self._integers = domains.inames | {arg.name for arg in scalars if dtype_of(arg).kind in "biu"}
        self._space = {
            name: space
            for name in knl.get_written_variables()
            if (space := knl.get_var_descriptor(name).address_space) != lp.AddressSpace.PRIVATE
        }
        self._uses = {insn.id: [a for a in accesses(insn) if a.name in self._space] for insn in knl.instructions}
        firsts: dict[object, str] = {}
        self._alike = {
            insn.id: firsts.setdefault((insn.within_inames, *map(self._space.get, insn.assignee_var_names())), insn.id)
            for insn in knl.instructions
        }
        """For each statement, the first that runs on the same work-items."""
        self._known: dict[tuple[frozenset[str], Kind], list[str]] = {}

    def users(self, insns: Sequence[Instruction]) -> list[Instruction]:
        """Those that touch a written array which is not private."""
        return [insn for insn in insns if self._uses[insn.id]]

    def is_global(self, name: str) -> bool:
        return self._space[name] == lp.AddressSpace.GLOBAL

    def arrays(self, one: Instruction, other: Instruction, across: Kind) -> list[str]:
        """The arrays that they share between the items of one group, or between groups."""
        key = frozenset((one.id, other.id)), across
        if key not in self._known:
            found: list[str] = []
            for a, b in itertools.product(self._uses[one.id], self._uses[other.id]):
                if a.name != b.name or a.name in found or not (a.is_write or b.is_write):
                    continue
                are_atomic = is_atomic(one, a.name) and is_atomic(other, a.name)
                if are_atomic and across is Kind.ITEM:  # loopy marks a plain read as atomic too.
                    are_atomic = one is other or _update_kind(one, a.name) == _update_kind(other, a.name) is not None
                if are_atomic or (across is Kind.GROUP and not self.is_global(a.name)):
                    continue
                if self._may_meet(one.id, a, other.id, b, across):
                    found.append(a.name)
            self._known[key] = found
        return self._known[key]

    def _may_meet(self, one: str, a: Access, other: str, b: Access, across: Kind) -> bool:
        pairs = zip(a.index, b.index, strict=False) if a.is_exact and b.is_exact else ()
        if any(is_integer(x) and is_integer(y) and x != y for x, y in pairs):
            return False
        return self._meet(self._touched(self._alike[one], a), self._touched(self._alike[other], b), across)

    @memoize_method
    def _touched(self, id_: str, access: Access) -> Region:
        insn = self._knl.id_to_insn[id_]
        region = self._domains.region(insn.within_inames) & self._grid.positions(insn) & self._domains.assumptions
        if is_on_tensor_cores(self._knl, insn):  # Its lanes read for each other, and in local memory past its edges.
            region = region if self.is_global(access.name) else self._domains.assumptions
            region = region.without([id_name(axis) for axis in self._grid.axes.values() if axis[0] is Kind.ITEM])
        ties = [p.Comparison(p.Variable(f"<axis {at}>"), "==", index) for at, index in enumerate(access.index)]
        for fact in map(Region.where, [*(ties if access.is_exact else ()), *access.guards]):
            if fact and fact.all_names <= self._integers | {f"<axis {at}>" for at in range(len(ties))}:
                region &= fact
        return region.without(self._varying | self._knl.temporary_variables.keys())

    @memoize_method
    def _meet(self, one: Region, other: Region, across: Kind) -> bool:
        axes = [a for a in dict.fromkeys(self._grid.axes.values()) if across is Kind.ITEM or a[0] is Kind.GROUP]
        if across is Kind.GROUP:
            items = [id_name(axis) for axis in self._grid.axes.values() if axis[0] is Kind.ITEM]
            one, other = one.without(items), other.without(items)
        apart = [id_name(axis) for axis in axes if axis[0] is across]
        differ = p.LogicalOr(tuple(p.Comparison(p.Variable(name), "!=", p.Variable(name + "'")) for name in apart))
        return not (one & other.renamed({name: name + "'" for name in apart}) & Region.exactly(differ)).is_empty


def _update_kind(insn: Instruction, name: str) -> str | None:
    """The operation of an atomic update of `name`. Updates of one kind give the same in any order."""
    is_update = any(isinstance(kind, AtomicUpdate) and kind.var_name == name for kind in getattr(insn, "atomicity", ()))
    return found[0] if is_update and (found := accumulation(insn)) else None


def with_barriers(knl: lp.LoopKernel, domains: Domains, grid: Grid, nodes: Sequence[Node]) -> list[Node]:
    """Add barriers to the tree of one launch. Raises if groups would have to wait for each other."""
    sharing = _Sharing(knl, domains, grid, nodes)
    if any(kind is Kind.GROUP for kind, _ in grid.axes.values()):
        _check_groups(knl, sharing, sharing.users(instructions(nodes)))
    if math.prod(grid.items) == 1:
        return list(nodes)

    def needed(earlier: list[Instruction], later: list[Instruction]) -> Barrier | None:
        pairs = [(a, b) for b in sharing.users(later) for a in sharing.users(earlier)]
        names = [name for a, b in pairs for name in sharing.arrays(a, b, Kind.ITEM)]
        return Barrier(fences_global=any(map(sharing.is_global, names))) if names else None

    def arrange(body: Sequence[Node], repeats: bool) -> list[Node]:
        done: list[Node] = []
        for node in body:
            node = Loop(node.iname, arrange(node.body, True)) if isinstance(node, Loop) else node
            if barrier := needed(_exposed(done, backwards=True)[0], _exposed([node])[0]):
                done.append(barrier)
            done.append(node)
        if repeats and (barrier := needed(_exposed(done, backwards=True)[0], _exposed(done)[0])):
            done.insert(0, barrier)
        return done

    arranged = arrange(nodes, False)
    # Any barrier may be the one that stands between two uses of global memory.
    insns = instructions(nodes)
    if (fence := needed(insns, insns)) and fence.fences_global:
        for node in walk(arranged):
            if isinstance(node, Barrier):
                node.fences_global = True
    return arranged


def _exposed(nodes: Sequence[Node], backwards: bool = False) -> tuple[list[Instruction], bool]:
    """The statements that no barrier hides from one end, and whether there is a barrier.

    A loop that holds a barrier always runs at least once, so it hides what lies beyond it.
    """
    found = []
    for node in reversed(nodes) if backwards else nodes:
        if isinstance(node, Statement):
            found.append(node.insn)
            continue
        inner, stopped = _exposed(node.body, backwards) if isinstance(node, Loop) else ([], True)
        found += inner
        if stopped:
            return found, True
    return found, False


def _check_groups(knl: lp.LoopKernel, sharing: _Sharing, insns: list[Instruction]) -> None:
    if knl.options.disable_global_barriers or len(insns) < 2:
        return
    needs = knl.recursive_insn_dep_map()
    for first, second in itertools.combinations(insns, 2):
        if first.id not in needs[second.id] or first.id in knl.get_nosync_set(second.id, scope="global"):
            continue
        if names := [name for name in sharing.arrays(first, second, Kind.GROUP) if Independent(name) not in knl.tags]:
            raise BuildError(
                f"statement {second.id} waits for {first.id}, but different work-groups use the same element of "
                f"{names[0]}. Put a global barrier (`... gbarrier`) between them."
            )
