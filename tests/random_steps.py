"""For each step of `Schedule`, a way to draw its arguments, with any steps that it needs before it."""

from collections import Counter

import loopy as lp
from random_kernels import sample

import loopwright as lw
from loopwright.ir.linear import names_in
from loopwright.ir.statements import accesses, all_loops, update_of

TAGS = ["g.0", "g.0", "g.1", "l.0", "l.0", "l.1", "unr", "ilp", "ilp", "ilp.seq", "vec", None]

DRAWS = {}
"""For each step its weight, and a function of a `Sequence`."""
KERNELS = {"mixed": sample}
"""The ways to draw a kernel: each is a function from a `random.Random` to a `random_data.Sample`."""
HOMES = {}
"""For each step, the kernels among which it most often applies."""


class Refused(Exception):
    """The step was refused, or the kernel has nothing that it could apply to."""


def attempt(action):
    """The result, or our own error. One that only wraps a crash in loopy or isl is a failure."""
    try:
        return action()
    except lw.Error as error:
        if error.__cause__ is not None and not isinstance(error.__cause__, lp.LoopyError | lw.Error):
            raise
        return error


class Sequence:
    """A schedule in the making, for a `random_data.Sample`."""

    def __init__(self, rng, case, s, sizes):
        self.rng, self.case, self.s, self.sizes = rng, case, s, sizes
        self.applied, self.refused = Counter(), Counter()
        """By name. A step that changes nothing is in neither."""
        self.pending = ""

    def draw(self, name=None):
        """Try one step. Says whether it changed the kernel."""
        name = name or self.rng.choices(list(DRAWS), [weight for weight, _ in DRAWS.values()])[0]
        before, applied = self.s, self.applied.copy()
        try:
            DRAWS[name][1](self)
        except Refused:
            self.s, self.applied = before, applied
        return self.applied[name] > applied[name]

    def do(self, name, /, *args, **kwargs):
        self.pending = f", then {name} {args} {kwargs}"
        result, self.pending = attempt(lambda: getattr(self.s, name)(*args, **kwargs)), ""
        if isinstance(result, lw.Error):
            self.refused[name] += 1
            raise Refused
        if result._flat != self.s._started()._flat:
            self.applied[name] += 1
            self.s = result

    def one(self, *options):
        return self.rng.choice(options)

    def among(self, options):
        if not (options := sorted(options, key=str)):
            raise Refused
        return self.rng.choice(options)

    def some(self, options, most=2):
        if not (options := sorted(options)):
            raise Refused
        return self.rng.sample(options, self.rng.randint(1, min(most, len(options))))

    @property
    def statements(self):
        return self.s._flat.instructions

    def statement(self, suits=all_loops):
        return self.s._flat.id_to_insn[self.among(insn.id for insn in self.statements if suits(insn))]

    def loop(self):
        return self.among(all_loops(*self.statements))

    def summed(self):
        return self.among(self.statement(lambda insn: insn.reduction_inames()).reduction_inames())

    def length(self):
        return self.one(1, 2, 2, 3, 4, 4)

    def read(self, name=None):
        """An access that reads an array argument inside some loop."""
        found = [
            access
            for insn in self.statements
            for access in accesses(insn)
            if access.name in ([name] if name else self.case.dtypes) and access.inames and not access.is_write
        ]
        return found[self.among(range(len(found)))]

    def short(self, iname, **tags):
        """A loop of constant length: this one, or the inner part of a split."""
        if self.s._domains.length(iname) and not tags:
            return iname
        self.do("split", iname, self.one(2, 3, 4), **tags)
        return f"{iname}_inner"

    def sweep(self, loops):
        return [self.short(iname) for iname in self.some(loops)]


def drawn(weight, home="mixed"):
    def register(function):
        DRAWS[function.__name__], HOMES[function.__name__] = (weight, function), home

    return register


@drawn(7)
def split(d):
    tags = d.one({}, {"inner": d.one(*TAGS)}, {"outer": "g.0"}, {"outer": "g.0", "inner": "l.0"})
    d.do("split", d.loop(), d.length(), **tags, **d.one({}, {}, {}, {"slabs": (0, 1)}, {"slabs": (1, 1)}))


@drawn(4)
def tag(d):
    d.do("tag", **{d.loop(): d.one(*TAGS)})


@drawn(4)
def reorder(d):
    loops = sorted(all_loops(d.statement()))
    d.do("reorder", *d.rng.sample(loops, len(loops)))


@drawn(2)
def tile(d):
    d.do("tile", **{iname: d.one(2, 3) for iname in d.some(all_loops(d.statement()))})


@drawn(1)
def unroll(d):
    d.do("unroll", d.loop(), d.one(None, d.length()))


@drawn(3)
def fuse(d):
    first, nests = d.loop(), [all_loops(insn) for insn in d.statements]
    beside = all_loops(*d.statements).difference(*(nest for nest in nests if first in nest))
    d.do("fuse", first, d.among(i for i in beside if d.s._domains.interval(i) == d.s._domains.interval(first)))


@drawn(3)
def fission(d):
    insn = d.statement(lambda insn: insn.within_inames and insn.depends_on)
    d.do("fission", d.among(insn.within_inames), insn.id)


@drawn(4)
def vectorize(d):
    d.do("vectorize", d.loop(), **d.one({}, {"width": 2}, {"width": 4}))


@drawn(2)
def register_tile(d):
    d.do("register_tile", **{d.loop(): d.length()})


@drawn(1)
def partial_sums(d):
    d.short(iname := d.summed(), inner=None)
    d.do("partial_sums", f"{iname}_outer")


@drawn(3)
def prefetch(d):
    access = d.read()
    d.do("prefetch", access.name, d.sweep(access.inames), **d.one({}, {}, {"transpose": True, "pad": 1}, {"width": 2}))


@drawn(6)
def prefetch_halo(d):
    d.do("prefetch_halo", "edged", d.sweep(d.read("edged").inames), pad=d.one(0, 1))


@drawn(2)
def pipeline(d):
    access = d.read()
    iname = d.among(access.summed or access.inames)
    item = d.short(d.among(access.inames - {iname}), outer=d.one("g.0", None), inner="l.0")
    d.do("prefetch", access.name, [item, d.short(iname, inner=None)])
    d.do("pipeline", f"{iname}_outer", d.one(1, 2))


@drawn(2)
def pack(d):
    access = d.read()
    d.do("pack", access.name, d.sweep(access.inames), trim=d.one(False, True))


@drawn(2)
def buffer(d):
    insn = d.statement(lambda insn: insn.within_inames and d.case.dtypes.keys() & set(insn.assignee_var_names()))
    d.do("buffer", insn.assignee_var_names()[0], d.sweep(insn.within_inames) if d.one(False, True) else ())


@drawn(1)
def layout(d):
    array = d.among([*d.case.dtypes, *d.s._knl.temporary_variables])
    rank = len(d.s._knl.get_var_descriptor(array).shape)
    d.do("layout", array, d.rng.sample(range(rank), rank), pad=d.one(0, 1))


@drawn(1)
def constant(d):
    d.do("constant", d.read().name)


@drawn(5)
def hoist(d):
    d.do("hoist", d.one(None, d.summed()))


@drawn(4)
def precompute(d):
    what = d.summed() if d.one(False, False, True) else d.among(d.case.pieces)
    d.do("precompute", what, d.sweep(all_loops(d.statement())) if d.one(False, True) else ())


@drawn(3)
def inline(d):
    d.do("inline", d.among(d.s._knl.temporary_variables))


@drawn(2)
def reduce_across_groups(d):
    d.do("reduce_across_groups", d.summed(), d.one(0, 1))


@drawn(1.5)
def grid_stride(d):
    d.do("grid_stride", d.loop(), d.one(1, 2, 3), d.length(), block=d.one(1, 2))


@drawn(1.5)
def chunks(d):
    d.do("chunks", d.loop(), d.one(1, 2, 3), d.length(), **d.one({}, {"length": 2}))


@drawn(1)
def from_zero(d):
    iname = d.among(i for i in all_loops(*d.statements) if (d.s._domains.interval(i) or [1])[0])
    d.do("decouple", iname, sorted(d.s._domains.coupled([iname]) - {iname}))
    d.do("from_zero", iname)


@drawn(6)
def as_reduction(d):
    insn = d.statement(lambda insn: update_of(insn) and insn.within_inames - names_in(insn.assignee))
    d.do("as_reduction", d.among(insn.within_inames - names_in(insn.assignee)))


@drawn(3)
def private_copies(d):
    insn = d.statement(update_of)
    iname = d.short(d.among(insn.within_inames))
    d.do("private_copies", insn.assignee_name, iname, atomic=d.one(False, False, True), pad=d.one(0, 1))
    if how := d.one(None, "g.0", "l.0"):
        d.do("tag", **{iname: how})


@drawn(2)
def new_launch(d):
    d.do("new_launch", d.statement(lambda insn: insn.depends_on).id)


@drawn(4)
def accumulate(d):
    iname = d.summed()
    loop = d.short(iname, inner=None).replace("_inner", "_outer") if d.one(False, True) else iname
    d.do("accumulate", loop, start=d.one(False, False, True))


@drawn(1.5)
def look_ahead(d):
    access = d.read()
    d.do("look_ahead", access.name, d.among(access.inames), d.one(0, 1, 2))


@drawn(0.5)
def bypass_cache(d):
    insn = d.statement(lambda insn: insn.within_inames and d.case.dtypes.keys() & set(insn.assignee_var_names()))
    d.do("bypass_cache", insn.assignee_var_names()[0])
    d.do("vectorize", d.among(insn.within_inames), width=4)


@drawn(0.5)
def assume(d):
    size = d.among(d.s._knl.all_params() & d.sizes.keys())
    d.do("assume", d.one(f"{size} <= {d.sizes[size]}", f"{size} >= 2", f"{size} % 2 == {d.sizes[size] % 2}"))


@drawn(6)
def assume_independent(d):
    insn = d.statement(lambda insn: "z" in insn.assignee_var_names())
    if sum("z" in each.dependency_names() for each in d.statements) > 1:  # The promise would be false.
        raise Refused
    d.do("assume_independent", "z")
    d.short(d.among(insn.within_inames), **d.one({"outer": "g.0"}, {"inner": "l.0"}, {"inner": "vec"}))


@drawn(1.5)
def fix(d):
    d.do("fix", **{size: d.sizes[size] for size in d.some(d.s._knl.arg_dict.keys() & d.sizes.keys())})


@drawn(1)
def decouple(d):
    loops = d.some(all_loops(d.statement()), 3)
    d.do("decouple", *d.one((), (loops[:2],), (loops[:1], loops[1:])))


@drawn(0.3)
def resident_groups(d):
    d.do("resident_groups", d.one(1, 2))


@drawn(2)
def apply(d):
    if d.one(False, True):
        d.do("apply", lp.split_iname, d.loop(), d.length(), inner_tag=d.one(None, "l.0", "unr"))
    else:
        d.do("apply", lp.prioritize_loops, d.some(all_loops(d.statement()), 3))
