import argparse

import pytest

import loopwright as lw
from loopwright.cli import values
from loopwright.cli.report import table
from loopwright.wording import duration


@pytest.mark.parametrize("text", ["100000", "1e5", "1E5", "100_000", "100,000", "100000.0", "10**5", "10^5", "0100000"])
def test_sizes_read_as_people_type_them(text):
    assert repr(values.size(text)) == "100000"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("true", True),
        ("False", False),
        ("none", None),
        ("0.5", 0.5),
        ("9007199254740993", 2**53 + 1),
        ("4,128", (4, 128)),
        ("(4, 8)", (4, 8)),
        ("element-last", "element-last"),
        ("'8'", "8"),
        ("nan", "nan"),
        ("1e999999999", float("inf")),
        ("print(1)", "print(1)"),
    ],
)
def test_literals(text, value):
    assert repr(values.literal(text)) == repr(value)


def test_pairs_may_be_pasted_from_a_candidate():
    assert values.pairs(["wg=64,", "tile=(4, 8), nodes-in=3"], "") == {"wg": "64", "tile": "(4, 8)", "nodes_in": "3"}
    for words, message in ((["n"], "name=value"), (["n="], "name=value"), (["n=1", "n=2"], "n is given twice")):
        with pytest.raises(lw.Error, match=message):
            values.pairs(words, "n=1")


def test_words_pick_by_title_with_sizes_in_any_spelling():
    titles = ["gemm m=1000 layout=nn on H100", "gemm m=10000 layout=nt on H100"]
    for words, expected in [([], [0, 1]), (["GEMM m=1e3"], [0]), (["h100", "m=10,000"], [1]), (["layout=NT"], [1])]:
        assert values.picked([0, 1], titles, words, "the store") == expected
    with pytest.raises(lw.Error, match="nothing in the store matches 'm=100'"):
        values.picked([0, 1], titles, ["m=100"], "the store")


def test_times_take_units_and_must_be_positive():
    assert [values.seconds(text) for text in ("1.5", "90s", "5m", "2min", "1h")] == [1.5, 90, 300, 120, 3600]
    for text in ("0", "-1", "nan", "inf", "5ms", "s", "true"):
        with pytest.raises(argparse.ArgumentTypeError, match="positive time"):
            values.seconds(text)


def test_durations_keep_three_digits():
    assert [duration(s) for s in (12.34, 0.5, 0.002347, 4.56e-5)] == ["12.3 s", "500 ms", "2.35 ms", "45.6 us"]


def test_cells_are_never_markup_or_terminal_commands():
    assert table(["a"], [["[bold]x[/oops] :smile: \x1b[2J"]]).splitlines()[1] == r"[bold]x[/oops] :smile: \x1b[2J"


def test_a_point_before_three_zeros_is_refused_in_a_count_but_not_in_a_real_number():
    values.check_unambiguous(["n=1000.000", "alpha=2.000"], reals=["alpha"])
    with pytest.raises(lw.Error, match=r"n is '100.000', which may mean 100 or 100000"):
        values.check_unambiguous(["n=100.000"])
    with pytest.raises(argparse.ArgumentTypeError, match="may mean 1 or 1000"):
        values.count("1.000")
