import json
import os
import shlex
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends.device import Device
from loopwright.cli import main
from loopwright.cli.subject import load
from loopwright.kernels.planning.derived import derive
from loopwright.search import driver
from loopwright.search.result import Progress, Result
from loopwright.search.task import make_task
from loopwright.search.trial import BASELINE, Trial

USER_FILE = """
    import loopy as lp
    import numpy as np
    import loopwright as lw

    print("noise from the user's file")

    def make(dtype="float32"):
        knl = lp.make_kernel("{[i]: 0<=i<n}", "out[i] = alpha*a[i]", name="scale", lang_version=(2018, 2))
        return lp.add_dtypes(knl, {"a": np.dtype(dtype), "alpha": np.dtype(dtype)})

    knl = make()
    space = lw.Space(wg=[16, 32, 4096], mode=["[/red]"])
    number = 3

    def untyped():
        return lp.make_kernel("{[i]: 0<=i<n}", "out[i] = alpha*a[i]", name="scale", lang_version=(2018, 2))

    def half_typed():
        return lp.add_dtypes(untyped(), {"a": np.float32})

    def promised():
        return lw.Schedule(knl, {"n": 64}).assume("n % 4 == 0")

    @lw.recipe
    def grouped(s, *, wg, mode="plain"):
        lw.require(wg < 1000, "too wide")
        return s.split("i", wg, outer="g.0", inner="l.0")

    def loopy_style(knl, wg=8):
        return lp.split_iname(knl, "i", wg, outer_tag="g.0", inner_tag="l.0")

    started = lw.recipe(starts=[{"wg": 4096}, {"wg": 32}, {"wg": 16}])(lambda s, wg: grouped(s, wg=wg))

    @lw.recipe
    def buggy(s):
        return undefined_name
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, as_default):
    """Runs a command line in a folder that holds `my.py`, saved as some editors do."""
    (tmp_path / "my.py").write_text(textwrap.dedent(USER_FILE), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "sizes.csv").write_text("n\n100\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        returned = main(shlex.split(line))
        out, run.err = capsys.readouterr()
        assert returned == status, run.err
        return json.loads(out) if "--json" in line else out

    return run


def test_help_names_every_command(cli):
    assert all(name in cli("") for name in ("devices", "list", "tune", "dump"))
    assert "--time-limit" in cli("tune --help")
    assert cli("--version") == f"loopwright {lw.__version__}\n"


@pytest.mark.devices("native", "opencl")
def test_devices_marks_the_default(cli, device):
    assert [d["works"] for d in cli("devices --json")["devices"] if d["id"] == "native"] == [True]
    assert [d["id"] for d in cli("devices --json")["devices"] if d["is_default"] and d["works"]] == [device.id]
    assert [line.split()[0] for line in cli("devices").splitlines() if line.endswith("default")] == [device.id]


def test_list_gives_sizes_and_recipes(cli):
    entry = {entry["name"]: entry for entry in cli("list --json")["kernels"]}["dg-diff"]
    assert entry["defaults"]["elements"] == 100_000
    assert "classic" in entry["recipes"]
    assert "elements=100000" in cli("list")


def test_dump_prints_the_first_recipe_and_nothing_else(cli):
    line = "dump dg-diff elements=1e3 nodes_in=4 --target opencl nodes_out=5"
    problem = lw.kernels.get("dg-diff", elements=1000, nodes_in=4, nodes_out=5)
    expected = problem.recipes(Device())[0].schedule(problem.schedule(Device()), **cli(f"{line} --json")["params"])
    assert cli(line).strip() == expected.code("opencl").strip()


def test_dump_writes_c_for_any_cpu_or_for_this_one(cli, tmp_path, device):
    problem = lw.kernels.get("axpy", n=1000)
    for words, planned in [("--target c", Device()), ("--device native", device)]:
        dumped = cli(f"dump axpy n=1000 {words} --json")
        expected = problem.recipes(planned)[0].schedule(problem.schedule(planned), **dumped["params"])
        assert dumped["source"].strip() == expected.code("c").strip()
    assert cli("dump my.py:knl --target c --out .") == ""
    assert (tmp_path / "scale.c").read_text() == cli("dump my.py:knl --target c")


def test_dump_takes_the_first_start_that_the_recipe_accepts(cli):
    assert cli("dump my.py:knl --recipe my.py:started --json")["params"] == {"wg": 32}


def test_set_picks_the_recipe_that_has_the_parameter(cli):
    dumped = cli("dump dg-diff elements=1000 nodes_in=4 nodes_out=5 --set wg=48 --json")
    assert (dumped["recipe"], dumped["params"]["wg"]) == ("classic", 48)
    assert "reqd_work_group_size(48," in dumped["source"]


def test_dump_takes_kernels_and_recipes_from_a_file(cli):
    source = cli("dump my.py:make dtype=float64 --recipe my.py:loopy_style --set wg=24")
    assert "double" in source and "reqd_work_group_size(24," in source and "noise" not in source
    assert cli("dump my.py --recipe my.py:grouped --space my.py --json")["params"] == {"wg": 16, "mode": "[/red]"}
    assert cli("dump my.py:knl --json")["recipe"] == BASELINE


def test_dump_writes_the_first_derived_plan_for_a_gpu_that_is_not_there(cli):
    dumped = cli("dump my.py:knl n=100000 --recipe auto --arch sm_90 --tolerance tf32 --json")
    s = lw.Schedule(load("my.py:knl", {}).kernel, {"n": 100000}, "sm_90")
    first = derive(s)[0]
    assert dumped["recipe"] == first.name
    assert dumped["source"] == first.schedule(s, **first.starts(s)[0]).code("cuda")
    assert "blockIdx" in dumped["source"]


def test_dump_writes_a_folder(cli, tmp_path):
    line = "dump my.py:knl --recipe my.py:grouped --set wg=8"
    assert cli(f"{line} --out new/folder") == ""
    assert (tmp_path / "new/folder/scale.cl").read_text() == cli(line)
    assert "split(" in (tmp_path / "new/folder/scale.schedule.py").read_text()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("tume", 2, "Did you mean 'tune'?"),
        ("tune", 2, "KERNEL"),
        ("tune dg-diff --budget 0", 2, "--budget: expected a whole number"),
        ("tune dg-diff --store x --no-store", 2, "not allowed with"),
        ("dump dg-diff --target metal", 2, "opencl"),
        ("tune dg-dif", 1, "Did you mean 'dg-diff'?"),
        ("tune dg-diff elemnts=5", 1, "Did you mean 'elements'?"),
        ("tune dg-diff elements=1.5", 1, "elements"),
        ("tune dg-diff 100", 1, "expected name=value"),
        ("tune dg-diff --recipe clasic", 1, "Did you mean 'classic'?"),
        ("tune dg-diff --device nonesuch", 1, "The devices are native ("),
        ("tune dg-diff --strategy best", 1, "exhaustive"),
        ("tune dg-diff --inputs my.py:number", 1, "not a dict of inputs"),
        ("tune dg-diff --inputs missing.npz", 1, "No such file"),
        ("tune my.py:knl", 1, "needs its sizes. Add them after it, as in n=1000."),
        ("dump dg-diff --set colour=red", 1, "no recipe takes colour"),
        ("dump dg-diff --set wg=wide", 1, "wg cannot be 'wide'. Its values are"),
        ("dump missing.py:knl", 1, "cannot read 'missing.py'"),
        ("dump my.py:kln", 1, "Did you mean 'knl'?"),
        ("dump my.py:number", 1, "not a loopy kernel"),
        ("dump my.py:knl m=3", 1, "no size 'm'"),
        ("dump my.py:knl n=many", 1, "n must be a whole number"),
        ("dump my.py:knl --recipe lanes_i", 1, "needs its sizes"),
        ("dump my.py:knl n=4096 --recipe lanes", 1, "Did you mean 'lanes_i'?"),
        ("dump my.py:untyped n=4096 --recipe lanes_i", 1, "no dtype for"),
        ("tune my.py:knl n=4096 --recipe lanes_i", 1, "has no recipe of its own"),
        ("tune my.py:knl --sizes sizes.csv --save ./my.py", 1, "would write over my.py"),
        ("dump my.py:knl --set wg=8", 1, "--set needs a recipe"),
        ("dump my.py:knl --space my.py:space", 1, "needs a --recipe"),
        ("dump my.py:knl --recipe my.py", 1, "grouped, started, buggy"),
        ("dump my.py:knl --recipe my.py:grouped", 1, "add --set wg=VALUE"),
        ("dump my.py:knl --recipe my.py:grouped --set wg=2000", 1, "rejected: too wide"),
        ("dump my.py:knl --out my.py", 1, "cannot write 'my.py/scale.cl'"),
    ],
)
def test_mistakes_get_a_short_message_in_either_form(cli, line, status, message):
    assert cli(line, status) == ""
    assert message in cli.err and "Traceback" not in cli.err
    assert message in cli(f"{line} --json", status)["error"]["message"]


def test_a_bug_in_the_users_file_shows_their_own_frames(cli, tmp_path):
    cli("dump my.py:knl --recipe my.py:buggy", 1)
    assert "return undefined_name" in cli.err and cli.err.count("  File ") == 1
    (tmp_path / "broken.py").write_text("def f(:\n")
    error = cli("dump broken.py:f --json", 1)["error"]
    assert error["type"] == "SyntaxError" and error["traceback"].count("  File ") == 1


@pytest.mark.devices("native", "opencl")
def test_tune_runs_a_users_recipe_and_its_dump_command_gives_the_winner(cli, device, tmp_path, monkeypatch):
    results = []
    real = driver.tune
    monkeypatch.setattr(driver, "tune", lambda *a, **k: results.append(real(*a, **k)) or results[0])
    np.savez(tmp_path / "in.npz", a=np.arange(1001, dtype=np.float32))
    line = "tune my.py:knl n=1,001 alpha=0.5 --recipe my.py:grouped --space my.py:space --inputs in.npz --no-store"
    data = cli(f"{line} --device {device.id} --json")
    assert {t["params"]["wg"]: t["status"] for t in data["trials"]} == {16: "ok", 32: "ok", 4096: "rejected"}
    assert (data["sizes"], data["failures"]) == ({"n": 1001}, {"rejected": 1})
    assert cli(data["dump_command"].removeprefix("loopwright")).strip() == results[0].best.source.strip()


@pytest.fixture
def finished(monkeypatch):
    """Stands in for the search, so that the times to show are known."""

    def trial(recipe, seconds=np.inf, status="ok", reason="", **params):
        return Trial(recipe=recipe, params=params, status=status, reason=reason, seconds=seconds, spread=0.02, runs=9)

    trials = (
        trial("fast", 0.002, rows=4),
        trial("fast", 0.00201, rows=8),
        trial("fast", 0.003, rows="[/red]"),
        trial("slow", 0.04, wg=32),
        trial("slow", status="wrong", reason="result[3] is [bold]nan", wg=7),
        trial("slow", status="rejected", reason="too wide", wg=8),
        trial("slow", status="rejected", reason="too wide", wg=9),
    )
    facts = {"best": trials[0], "ties": trials[1:2], "baseline": trial(BASELINE, 0.1), "trials": trials}
    facts |= {"name": "dg-diff", "sizes": {}, "device": Device(), "flops": 245_000_000, "metric": "GFLOP/s"}

    def tune(*args, progress, **options):
        tune.options = options
        for done, each in enumerate(trials, 1):
            progress(Progress(trial=each, best=trials[0], done=done, budget=7, elapsed=1.0, time_limit=None))
        return Result(**facts)

    monkeypatch.setattr(driver, "tune", tune)
    tune.facts = facts
    return tune


def test_tune_shows_the_ranking_the_failures_and_a_line_to_paste(cli, finished):
    out = cli("tune dg-diff --top 2 --budget 1e2 --time-limit 1m --timeout 5 --seed 0 --store a.db --strategy local")
    limits = {"budget": 100, "time_limit": 60, "timeout": 5}
    assert finished.options == {**limits, "seed": 0, "store": "a.db", "strategy": "local"}
    lines = [" ".join(line.split()) for line in out.splitlines()]
    start = lines.index("rank time spread GFLOP/s speed-up candidate")
    assert lines[start + 1 : start + 5] == [
        "1 2.00 ms 2.0% 122 50.0x fast(rows=4)",
        "=2 2.01 ms 2.0% 122 49.8x fast(rows=8)",
        "4 40.0 ms 2.0% 6.12 2.50x slow(wg=32)",
        "5 100 ms 2.0% 2.45 1.00x untransformed",
    ]
    assert "Failed: 2 rejected, 1 wrong." in lines
    assert "wrong, such as slow(wg=7): result[3] is [bold]nan" in lines
    assert "knl = fast(knl, rows=4)" in lines
    assert cli.err == "1 s, 1/7 tried, best 2.00 ms: fast(rows=4)\n"


def test_a_library_winner_can_be_pasted_into_an_empty_file(cli, finished):
    kernel = "dg-diff elements=1000 nodes_in=4 nodes_out=5"
    dumped = cli(f"dump {kernel} --recipe classic --json")
    problem = lw.kernels.get("dg-diff", elements=1000, nodes_in=4, nodes_out=5)
    (classic,) = (recipe for recipe in problem.recipes() if recipe.name == "classic")
    schedule = classic.schedule(problem.schedule(), **dumped["params"])
    finished.facts["best"] = Trial(recipe="classic", params={}, status="ok", seconds=1, _make_schedule=lambda: schedule)
    names = {}
    exec(cli(f"tune {kernel} --json")["python"], names)
    assert names["knl"].code("opencl").strip() == dumped["source"].strip()


@pytest.mark.parametrize(
    "words", ["knl n=4096", "knl --inputs in.npz", "half_typed n=4096 alpha=0.5", "promised", "promised n=4096"]
)
def test_the_dump_command_gives_a_derived_winner(cli, finished, device, monkeypatch, words):
    winners = []

    def tune(knl, recipe, space, *, progress, sizes=None, inputs=None):
        task = make_task(knl, sizes, inputs, None, device)
        derived = derive(task.schedule)[0]
        params = derived.space(task.schedule).sample(1)[0]
        winners.append(derived.schedule(task.schedule, **params))
        best = Trial(recipe=derived.name, params=params, status="ok", seconds=1, _make_schedule=lambda: winners[0])
        return Result(**finished.facts | {"best": best, "sizes": task.sizes, "device": device})

    monkeypatch.setattr(driver, "tune", tune)
    np.savez("in.npz", a=np.ones(4096, np.float32))
    command = cli(f"tune my.py:{words} --json")["dump_command"]
    assert cli(command.removeprefix("loopwright")).strip() == winners[0].code(device.target).strip()
    assert "double" not in winners[0].code("opencl")


def test_export_gives_the_source_where_only_the_inputs_give_the_dtypes(cli, finished):
    np.savez("in.npz", a=np.ones(8, np.float32), alpha=2.0)
    finished.facts["sizes"] = {"n": 8}
    command = cli("tune my.py:untyped --inputs in.npz --store a.db --json")["dump_command"]
    assert command == f"loopwright export my.py:untyped n=8 --device {Device().id} --inputs in.npz --store a.db"
    assert cli("tune my.py:untyped --inputs in.npz --no-store --json")["dump_command"] is None


def test_a_terminal_gets_a_bar(cli, finished, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert cli("tune dg-diff --json")["best"]["seconds"] == 0.002
    assert "7/7 tried" in cli.err


def test_ctrl_c_prints_the_best_so_far(cli, finished):
    finished.facts["interrupted"] = True
    out = cli("tune dg-diff", 130)
    assert "best so far" in out and "knl = fast(knl, rows=4)" in out


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "loopwright", "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
