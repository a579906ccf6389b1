"""Draws for the steps that reorder iterations."""

from random_nests import nests
from random_steps import KERNELS, Refused, drawn

KERNELS["nests"] = nests


def _path(d, least=1):
    """The loops around some statement, outermost first."""
    insn = d.statement(lambda insn: len(insn.within_inames.intersection(d.s._order)) >= least)
    return [iname for iname in d.s._order if iname in insn.within_inames]


def _pair(d):
    path = _path(d, 2)
    return sorted(d.rng.sample(path, 2), key=path.index)


def _linear(d, outer):
    terms = [f"{d.one(1, 1, 2, -1)}*{name}" for name in (*outer, *d.sizes) if d.rng.random() < 0.35]
    return " + ".join([*terms, str(d.one(-1, 0, 1, 1, 2))])


@drawn(1, home="nests")
def shift(d):
    path = _path(d)
    at = d.rng.randrange(len(path))
    moving = d.some(insn.id for insn in d.statements if path[at] in insn.within_inames)
    d.do("shift", path[at], _linear(d, path[:at]), moving if d.rng.random() < 0.7 else ())


@drawn(1, home="nests")
def skew(d):
    outer, inner = _pair(d)
    d.do("skew", inner, outer, d.one(1, 1, 2, 3, -1))
    if d.rng.random() < 0.5:
        d.do("interchange", outer, inner)


@drawn(1, home="nests")
def reverse(d):
    d.do("reverse", d.among(_path(d)))


@drawn(1, home="nests")
def split_at(d):
    path = _path(d)
    at = d.rng.randrange(len(path))
    d.do("split_at", path[at : at + d.one(1, 1, 2)], *(_linear(d, path[:at]) for _ in range(d.one(1, 1, 2))))


@drawn(1, home="nests")
def distribute(d):
    d.do("distribute", d.some(_path(d)))


@drawn(1, home="nests")
def interchange(d):
    d.do("interchange", *_pair(d))


@drawn(2, home="nests")
def tile_nest(d):
    path, before = _path(d), d.s._knl.all_inames()
    loops = path[d.one(0, 0, 0, 1) :][: d.one(1, 2, 2, 3)] or path
    shape = d.one("box", "wavefront", "diamond") if len(loops) > 1 else "box"
    if shape != "diamond":
        d.rng.shuffle(loops)
    d.do("tile_nest", loops, [d.one(1, 2, 3, 4, 8) for _ in loops], shape=shape, around=d.one(None, None, path[0]))
    if shape != "box" and d.rng.random() < 0.7:
        (tile,) = (iname for iname in d.s._knl.all_inames() - before if iname.startswith(f"{loops[1]}_tile"))
        d.do("tag", **{tile: "g.0"})


@drawn(1, home="nests")
def reschedule(d):
    d.do("reschedule", d.one((), d.among(_path(d))))


@drawn(1, home="nests")
def expand(d):
    name = d.among(d.s._flat.temporary_variables)
    insn = d.statement(lambda insn: name in insn.assignee_var_names())
    if not (path := [iname for iname in d.s._order if iname in insn.within_inames]):
        raise Refused
    d.do("expand", name, path[d.one(0, 0, 1) % len(path) : d.rng.randint(1, len(path) + 1)] or path)
