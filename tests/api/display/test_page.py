"""The report, from Python and from a store."""

import contextlib
import dataclasses
import json

import loopy as lp
import made_up
import pytest
from made_up import result, trial
from pages import Page

import loopwright as lw
from loopwright.cli import main
from loopwright.search.measurement import Measurement
from loopwright.search.store.database import Store
from loopwright.search.trial import BASELINE

MARKUP = "<i>$x^$</i>&amp;"


@pytest.mark.slow
def test_names_with_markup_stay_text_and_nothing_is_fetched(tmp_path, monkeypatch):
    device = dataclasses.replace(made_up.DEVICE, name=f"d{MARKUP}")
    made_up.knows_roofline(monkeypatch, device)
    trials = [trial(2 + n, recipe=f"r{MARKUP}", **{f"p{MARKUP}": n % 2, "q": f"{n}<i>"}) for n in range(3)]
    searched = result([*trials, trial(reason=f"f{MARKUP}")], name=f"k{MARKUP}", device=device)
    schedule = lw.Schedule(made_up.kernel(), device=device).apply(
        lambda knl, note: lp.split_iname(knl, "i", 2), f"s{MARKUP}"
    )
    lw.report(tmp_path / "r.html", searched, schedule, made_up.dispatcher(f"n{MARKUP}", f"v{MARKUP}"))

    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert page.tags.count("svg") == 5
    assert not {"i", "script", "link", "img"}.intersection(page.tags)
    for start in "drpfksnv":
        assert start + MARKUP in page.text
    assert f"k{MARKUP}: progress of the search" in page.text
    assert f"0: v{MARKUP}(wg=8)" in page.text
    assert all(value.startswith(("#", "data:")) for name, value in page.attributes if name.endswith(("href", "src")))


@pytest.fixture
def store(tmp_path):
    """As two searches on another machine would have left it: one of the library's axpy, and one of a user's kernel."""
    path, axpy = tmp_path / "store.sqlite", lw.kernels.get("axpy", n=4096)
    plains = {"axpy": axpy.schedule(made_up.DEVICE), "rows": lw.Schedule(made_up.kernel(), {"m": 64, "n": 8})}
    with contextlib.closing(Store(path)) as records:
        for name, plain in plains.items():
            settings, device = axpy.settings if name == "axpy" else {}, dataclasses.asdict(made_up.DEVICE)
            records.add_task(name, name=name, sizes=plain.sizes, settings=settings, device=device)
            winner = plain.split("i", 16, outer="g.0")
            records.add_program(winner.program())
            digest = winner.program().digest()
            found = {"b": trial(40, recipe=BASELINE), digest: trial(1.5, tile=(4, 4)), "c": trial(3, tile=(2, 2))}
            for code, each in found.items():
                records.add_measurement(name, code, "run", Measurement("ok", samples=(each.seconds,) * 3))
                records.add_trial(name, each, code, winner.to_json() if code == digest else None)
            records.add_trial(name, trial(reason="too wide", tile=(8, 8)), None, None)
            final = {"program": digest, "recipe": "tiled", "params": {"tile": (4, 4)}, "is_tied": False}
            records.add_ranking(name, [final | {"seconds": 0.002, "spread": 0.01, "runs": 20}], is_complete=True)
    return path


def test_the_command_reports_a_store(store, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("loopwright.display.page._pictures", lambda *_: None)
    out = tmp_path / "out" / "r.html"
    assert main(["report", "--store", str(store), "--out", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["results"] == 2
    page = Page(out.read_text(encoding="utf-8"))
    assert page.rows.count(["1", "2.00 ms", "1.0%", "20.0x", "", "tiled(tile=(4, 4))"]) == 2
    assert page.rows.count(["2", "3.00 ms", "2.5%", "13.3x", "", "tiled(tile=(2, 2))"]) == 2
    assert page.rows.count(["1", "rejected", "too wide", "tiled(tile=(8, 8))"]) == 2
    assert "for i_outer in range(256):  # g.0" in page.text, "the library's kernel is made again"
    assert '    s = s.split("i", 16, outer="g.0")\n    return s\n\n\nknl = tuned(knl)' in page.text
    assert "void rows_kernel(" in page.text, "the user's kernel has its stored code"

    assert main(["report", "--store", str(store), "--out", str(out), "--latest", "1"]) == 0
    assert "1 older" in capsys.readouterr().err
    assert "axpy" not in out.read_text(encoding="utf-8")


def test_mistakes_are_named_and_nothing_is_lost(store, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = store.read_bytes()
    for words, message in [
        (["gemm", "--store", store], "matches 'gemm'. It holds:\n  rows m=64 n=8 on made-up CPU"),
        (["--store", "none.sqlite"], "there is no store at none.sqlite"),
        (["--store", store, "--out", store], "must end in .html"),
        (["--store", store, "--out", tmp_path], "it is a folder"),
        (["--dispatcher", store], "is not a saved dispatcher"),
    ]:
        assert main(["report", *map(str, words)]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(lw.Error, match="a str has no view"):
        lw.report("r.html", "gemm")
    assert (list(tmp_path.iterdir()), store.read_bytes()) == ([store], before)
