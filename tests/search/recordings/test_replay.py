"""Reading recorded timings, writing them out, and running strategies on them."""

import csv
import gzip
import json
import math
from contextlib import closing

import pytest

import loopwright as lw
from loopwright.cli import main
from loopwright.search.recordings import json_files, writing
from loopwright.search.recordings import reading as recordings
from loopwright.search.recordings.reading import Recording, Row
from loopwright.search.recordings.replay import Replay
from loopwright.search.store.database import Store
from loopwright.search.trial import Trial

ENTRIES = {
    "32,a": {"x": 32, "mode": "a", "time": 2.0, "times": [2.1, 1.9]},
    "64,a": {"x": 64, "mode": "a", "time": "RuntimeFailedConfig"},
    '32,}"é': {"x": 32, "mode": '}"é', "time": 0.5e0, "times": [5e-1, -0.0], "valid": True},
    "64,b": {"x": 64, "mode": "b", "__error__": "CompilationFailedConfig"},
}
HEADER = {"device_name": "GPU", "kernel_name": "conv", "problem_size": [8, 9], "tune_params_keys": ["x", "mode"]}
CACHE = json.dumps(HEADER | {"cache": ENTRIES}, ensure_ascii=False)
ROWS = [("ok", 0.002), ("crashed", math.inf), ("ok", 0.0005), ("build_failed", math.inf)]

OURS = Recording(
    "gemm",
    "=CPU",
    {"n": 4},
    [
        Row("untransformed", {}, "ok", 0.125),
        Row("tiled", {"recipe": -1, "tile": [2, 4], "on": True}, "ok", 0.25),
        Row("tiled", {"recipe": 2, "tile": [2, 4], "on": None}, "timeout"),
        Row("@plain", {"status": " +1;=2"}, "ok", 0.5),
    ],
)


def read(tmp_path, data):
    (path := tmp_path / "timings").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    (recording,) = recordings.read(path)
    return recording


def outcomes(recording):
    return [(row.status, row.seconds) for row in recording.rows]


@pytest.mark.parametrize(
    "data",
    [
        CACHE.encode(),
        gzip.compress(CACHE.encode()),
        gzip.compress(CACHE[:50].encode()) + gzip.compress(CACHE[50:].encode()),
        f"\r\n{CACHE}\r\n".encode("utf-8-sig"),
        CACHE.encode("utf-16"),
        CACHE.encode("utf-16-le"),
    ],
    ids=["plain", "gzip", "two gzips", "bom", "utf-16", "utf-16 with no bom"],
)
def test_a_kernel_tuner_cache_reads_alike_however_it_was_saved(tmp_path, data):
    found = read(tmp_path, data)
    assert found.title == "conv size=8x9 on GPU" and not found.is_cut_off
    assert outcomes(found) == ROWS and found.rows[2].params == {"x": 32, "mode": '}"é'}


def test_a_windows_code_page_costs_only_its_accents(tmp_path):
    found = read(tmp_path, CACHE.encode("cp1252"))
    assert outcomes(found) == ROWS and found.rows[2].params == {"x": 32, "mode": '}"\N{REPLACEMENT CHARACTER}'}
    result = {"configuration": {}, "invalidity": "correct", "times": {"runtimes": [1]}}
    t4 = json.dumps({"metadata": {"timeunit": "\N{MICRO SIGN}s"}, "results": [result]}, ensure_ascii=False)
    assert outcomes(read(tmp_path, t4.encode("cp1252"))) == [("ok", 1e-6)]


def test_utf_16_may_be_cut_off_in_mid_character(tmp_path):
    assert outcomes(read(tmp_path, CACHE.encode("utf-16")[:-3])) == ROWS


@pytest.mark.parametrize("ascii_only", [False, True])
def test_a_cache_cut_off_at_any_byte_gives_its_whole_entries(tmp_path, ascii_only):
    data = json.dumps(HEADER | {"cache": ENTRIES}, ensure_ascii=ascii_only).encode()
    entries = [json.dumps(entry, ensure_ascii=ascii_only).encode() for entry in ENTRIES.values()]
    for end in range(data.index(b'"cache": {') + 10, len(data)):
        found = read(tmp_path, data[:end])
        assert found.is_cut_off and outcomes(found) == ROWS[: sum(entry in data[:end] for entry in entries)]
    assert outcomes(read(tmp_path, gzip.compress(data, 0)[:-30])) == ROWS[:3]


def test_t4_follows_its_units_and_its_words_for_failure(tmp_path):
    def result(x, invalidity="correct", correctness=1, **rest):
        return {"configuration": {"x": x}, "invalidity": invalidity, "correctness": correctness, "times": {}, **rest}

    results = [
        result(1, measurements=[{"name": "energy", "value": 9}, {"name": "time", "value": 4, "unit": ""}]),
        result(2, measurements=[{"name": "time", "value": 3, "unit": "s"}]),
        result(3, times={"runtimes": [1, 3]}),
        result(4, "constraints", 0),
        result(5, correctness=0),
    ]
    found = read(tmp_path, {"metadata": {"timeunit": "miliseconds"}, "results": results})
    assert outcomes(found) == [("ok", 0.004), ("ok", 3), ("ok", 0.002), ("rejected", math.inf), ("wrong", math.inf)]


def t4_of(objective, unit="", **rest):
    measurements = [{"name": objective, "value": 5, "unit": unit}]
    result = {"configuration": {"x": 1}, "invalidity": "correct", "objectives": [objective], "times": {}}
    return {"results": [result | {"measurements": measurements} | rest]}


def test_an_objective_that_is_no_time_is_named(tmp_path, capsys):
    for data in (t4_of("GFLOP/s", times={"runtimes": [2]}), HEADER | {"objective": "GFLOP/s", "cache": ENTRIES}):
        assert outcomes(read(tmp_path, data))[0] == ("ok", 0.002)
        assert main(["replay", str(tmp_path / "timings"), "--strategy", "random"]) == 0
        assert "is GFLOP/s. Only its times are used" in capsys.readouterr().err
    found = read(tmp_path, t4_of("latency", "s"))
    assert (outcomes(found), found.objective) == ([("ok", 5)], "")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"x,time\n1,2", "is not JSON"),
        (b"\x1f\x8bnot gzip", "damaged gzip"),
        (CACHE[:40].encode(), "is cut off before its timings"),
        (CACHE.replace('"time": 2.0,', '"time": 2.0').encode(), "is damaged at line 1, column"),
        (CACHE.replace("2.0", '"2,0"').encode(), r"the time of \{'x': 32, 'mode': 'a'\} is '2,0', not a number"),
        (CACHE.replace("2.0", "-2").encode(), "is -2, not a number above 0"),
        (CACHE.replace('"x": 64, ', "").encode(), "'x' is missing"),
        (b"[" * 100_000, "cannot be read as JSON"),
        (t4_of("energy", "J"), "its objective is energy, and .* has no time"),
        (HEADER | {"objective": "score", "cache": {"1,a": {"x": 1, "mode": "a", "score": 3}}}, "objective is score"),
        ({"cache": 3}, "not laid out as its format requires"),
        ({"results": [], "schema_version": "2.0.0"}, "has T4 format 2.0.0"),
        ({"recordings": [], "version": 2}, "has format 2"),
        ([1], "is JSON, but not a Kernel Tuner cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(lw.Error, match=message):
        read(tmp_path, data)


def test_a_file_that_unzips_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MOST_BYTES", 1000)
    with pytest.raises(lw.Error, match="holds over 1000 bytes"):
        read(tmp_path, gzip.compress(b" " * 5000))


@pytest.mark.parametrize("name", ["out.json", "out.t4.json"])
def test_exports_read_back_the_same(tmp_path, name):
    writing.write([OURS], tmp_path / name)
    assert recordings.read(tmp_path / name) == [OURS]
    assert ("results" in json.loads((tmp_path / name).read_text())) == ("t4" in name)


def test_csv_keeps_numbers_as_numbers_and_text_from_being_a_formula(tmp_path):
    writing.write([OURS], tmp_path / "out.CSV")
    with open(tmp_path / "out.CSV", encoding="utf-8-sig", newline="") as file:
        _, tiled, failed, plain = csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert (tiled["device"], tiled["seconds"], tiled["recipe_"], tiled["tile"]) == ("'=CPU", 0.25, -1, "[2, 4]")
    assert (failed["status"], failed["seconds"]) == ("timeout", "")
    assert (plain["recipe"], plain["status_"]) == ("'@plain", "' +1;=2")


def test_an_export_that_cannot_be_made_leaves_the_file_alone(tmp_path):
    (old := tmp_path / "old.t4.json").write_text("mine")
    Store(tmp_path / "store.json").close()
    with pytest.raises(lw.Error, match="holds one problem on one device, and there are 2"):
        writing.write([OURS, OURS], old)
    for name, message in {
        "a.xlsx": "End its name with",
        "old.t4.json/a.csv": "cannot write",
        "store.json": "a database",
    }.items():
        with pytest.raises(lw.Error, match=message):
            writing.write([OURS], tmp_path / name)
    assert old.read_text() == "mine" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("pending", [1, 2])
def test_a_replay_scores_against_the_optimum_and_leaves_out_the_baseline(pending):
    replay = Replay(OURS)
    assert replay.run("exhaustive", 9, 0, pending) == [0.25, 0.5, math.inf]
    assert replay.run("exhaustive", 2, 0, pending) == [0.25, 0.5]
    assert replay.scores([[math.inf, 0.5, 0.25], [0.5, 0.25]], [1, 2, 3]) == [0.25, 0.75, 1]


def test_the_command_replays_each_problem_of_a_store_apart(tmp_path, capsys):
    def command(*words):
        status = main(["replay", str(tmp_path / "store"), *map(str, words), "--json"])
        return status, json.loads(capsys.readouterr().out)

    assert "No such file" in command()[1]["error"]["message"] and not (tmp_path / "store").exists()
    with closing(Store(tmp_path / "store")) as store:
        for n in (8, 80):
            store.add_task(str(n), name="k", sizes={"n": n}, settings={}, device={"name": "CPU"})
            for program, (wg, seconds) in enumerate([(1, 9), (1, 4), (2, 2), (4, 1), (8, 8)]):
                trial = Trial(recipe="r", params={"wg": wg}, status="ok", seconds=n * seconds)
                store.add_trial(str(n), trial, str(program), None)
    assert [replay["optimum"]["seconds"] for replay in command("--seeds", 1)[1]["replays"]] == [80, 8]
    status, report = command("n=8", "--strategy", "exhaustive")
    (replay,) = report["replays"]
    assert (status, replay["evaluations"], replay["scores"]) == (0, [1, 2, 4], {"exhaustive": [0.25, 0.5, 1]})
    assert "It holds:\n  k n=80 on CPU" in command("n=9")[1]["error"]["message"]
    assert "is the file being read" in command("--export", tmp_path / "store")[1]["error"]["message"]
    assert command("n=80", "--export", tmp_path / "k.t4.json")[1]["trials"] == 4
