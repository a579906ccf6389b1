"""The part of benchmarks/gpu.py that needs no GPU."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
from gpu_rows import LEADING, PLAIN, ROOFLINE, ROWS, cells, search_seconds


@pytest.mark.parametrize(
    ("within", "least_rows"), [(20, 1), (300, len(LEADING)), (500, len(LEADING) + 3), (1e9, len(ROWS))]
)
def test_the_rows_end_in_time_and_the_leading_ones_come_first(within, least_rows):
    left, ran = within, []
    for number, row in enumerate(ROWS):
        if seconds := search_seconds(ROWS[number:], left):
            left -= seconds * row.searches + 12
            ran.append(row)
    assert left > -1e-3
    assert ran[:least_rows] == ROWS[:least_rows]


@pytest.mark.parametrize(("plain", "roofline", "verdict"), [(1.6, 0.5, "met"), (1.1, 0.9, "met"), (1.4, 0.8, "MISSED")])
def test_either_target_of_a_dg_operator_is_enough(plain, roofline, verdict):
    record = {"seconds": 1, "rate": 1, "metric": "GFLOP/s", "candidates": 1, "uses_tensor_cores": True}
    found = cells(
        next(row for row in ROWS if PLAIN in row.targets), record | {"peers": {PLAIN: plain, ROOFLINE: roofline}}
    )
    assert found[4] == f"1.5 of no tensor cores or 0.85 of roofline: {verdict}"
