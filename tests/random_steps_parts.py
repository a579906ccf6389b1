"""A draw for `in_parts`, whose regions get random steps of their own."""

from random_steps import DRAWS, Refused, Sequence, attempt, drawn

import loopwright as lw
from loopwright.transforms.steps.parts import whole_of

_OF_THE_WHOLE = {"in_parts", "assume", "assume_independent", "fix", "layout"}


@drawn(1.5, home="chains")
def in_parts(d):
    if isinstance(whole := attempt(lambda: whole_of(d.s)), lw.Error) or len(whole.blocks) < 2:
        raise Refused
    weights = {name: weight for name, (weight, _) in DRAWS.items() if name not in _OF_THE_WHOLE}

    def recipe(s):
        own = Sequence(d.rng, d.case, s, {name: d.sizes[name] for name in s._knl.arg_dict.keys() & d.sizes.keys()})
        for name in d.rng.choices(list(weights), list(weights.values()), k=d.one(0, 2, 4)):
            if any(insn.within_inames for insn in own.s._knl.instructions):
                own.draw(name)
        return own.s

    firsts, parts = [block.statements[0] for block in whole.blocks], []
    while firsts:
        length = d.one(1, 1, 2, 3)
        parts += [(recipe, firsts[:length])] * d.one(0, 1, 1)
        del firsts[:length]
    d.do("in_parts", *parts)
