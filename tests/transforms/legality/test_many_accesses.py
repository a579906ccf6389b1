"""Among many accesses to one array, those that are alike stand for each other. No hazard may hide behind them."""

import sys

import pytest
from stepping import schedule

from loopwright.common.errors import IllegalStep

COUNT = 24


def updates(odd_one, count=COUNT):
    lines = [f"y[{k % 2},i] = 0.5*y[{k % 2},i] + {k}*x[i]" for k in range(count)]
    lines[count // 2] = odd_one or lines[count // 2]
    return schedule("{[i]: 1<=i<9}", ["for i", *lines, "end"], {"x": "9", "y": "2,9"}, seq_dependencies=True)


@pytest.mark.parametrize("odd_one", ["y[0,i] = y[0,i-1]", "y[1,i-1] = x[i]", "y[i%2,1] = x[i]", "y[0,i] = y[1,i-1]"])
def test_one_statement_among_many_keeps_a_loop_sequential(odd_one):
    with pytest.raises(IllegalStep, match=r"\by\b"):
        updates(odd_one).tag(i="g.0")


def test_the_work_of_a_step_grows_with_the_statements_and_no_faster():
    def calls(count):
        s, made = updates(None, count), []
        sys.setprofile(lambda *_: made.append(None))
        try:
            s.split("i", 4, outer="g.0", inner="l.0").program()
        finally:
            sys.setprofile(None)
        return len(made)

    calls(COUNT)
    assert calls(4 * COUNT) < 6 * calls(COUNT)
