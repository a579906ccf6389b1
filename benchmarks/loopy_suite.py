"""Replays the kernel calls of loopy's own test suite, and says where Loopwright differs from loopy.

python benchmarks/loopy_suite.py                       # every call, on each target
python benchmarks/loopy_suite.py native -k callables   # some calls, on one target
python benchmarks/loopy_suite.py opencl cuda --failed  # those that were not the same last time
python benchmarks/loopy_suite.py tune                  # a short search for each of a sample of the calls

The first run fetches the source release of the installed loopy with pip, and runs its tests on OpenCL to record the
calls. That needs pytest-xdist. PYOPENCL_TEST names the device to record on: PoCL 3.0 takes minutes
to build some of loopy's code.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

from loopwright.backends.devices import resolve
from loopwright.common.files import cache_dir
from loopwright.search.workers.process import STARTUP_SECONDS, Worker, WorkerLost
from loopwright.search.workers.scratch import scratch_folder

TARGETS = ("opencl", "native", "cuda")
GOOD = ("same", "compiles")
CALLS_PER_WORKER = 150


def fetch(folder: Path) -> Path:
    release = folder / f"loopy-{version('loopy')}"
    if not release.exists():
        download = ["download", "--no-binary", "loopy", "--no-deps", "--dest", folder, f"loopy=={version('loopy')}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(f"{release}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return release


def record(folder: Path) -> None:
    """Their tests run in a worker of pytest-xdist, which is replaced if one of them crashes or hangs."""
    tests, partial = fetch(folder) / "test", folder / "unfinished"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    environment = {
        "PYOPENCL_TEST": resolve("opencl").id.removeprefix("opencl:"),
        **os.environ,
        "LOOPY_SUITE_CALLS": str(partial),
        "LOOPY_NO_CACHE": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]),
    }
    options = "-p loopy_suite_calls -q -n 1 --max-worker-restart 50 --disable-warnings"
    ended = subprocess.run([sys.executable, "-m", "pytest", *options.split(), "--tb=line"], cwd=tests, env=environment)
    if ended.returncode > 1:  # Some of their tests may fail on this driver. The calls that ran still count.
        sys.exit("loopy's tests could not be run to their end.")
    shutil.rmtree(folder / "calls", ignore_errors=True)
    partial.rename(folder / "calls")


class Replayer:
    """Runs each call in a worker, so that a crash or a hang costs only that call."""

    def __init__(self, scratch: Path, timeout: float) -> None:
        self._scratch, self._timeout = scratch, timeout
        self._worker: Worker | None = None
        self._count = 0

    def __call__(self, path: Path, target: str) -> tuple[str, str]:
        self._count += 1
        if self._count % CALLS_PER_WORKER == 0:
            self.close()
        if self._worker is None or not self._worker.is_alive:
            self._worker = Worker("loopy_suite_replay.Replay", self._scratch, runs_kernels=True)
            self._worker.begin()
            self._worker.receive(STARTUP_SECONDS)
        try:
            return self._worker.call("verdict", path, target, timeout=self._timeout, grace=3 * self._timeout)
        except WorkerLost as error:
            return "broke", str(error)

    def close(self) -> None:
        if self._worker and self._worker.is_alive:
            self._worker.kill()


def sample(calls: list[Path], count: int) -> list[Path]:
    """Of the calls that there is something to tune in. `tune` refuses the others, with that as the cause."""
    from loopy_suite_calls import load

    useful = [path for path in calls if any(output.size for output in load(path).outputs.values())]
    print(
        f"\n{len(calls) - len(useful)} of the {len(calls)} calls have no output, or only empty ones, and are not drawn."
    )
    return random.Random(0).sample(useful, min(count, len(useful)))


def report(target: str, verdicts: dict[str, tuple[str, str]]) -> None:
    counts = Counter(verdict for verdict, _ in verdicts.values())
    print(f"\n{target}, {len(verdicts)} calls: " + ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common()))
    groups = defaultdict(list)
    for name, (verdict, cause) in verdicts.items():
        if verdict not in GOOD:
            groups[verdict, re.sub(r"'\w+'|\d+", "", cause)[:70]].append(name)
    for (verdict, _), names in sorted(groups.items()):
        print(f"  {len(names)} {verdict}: {verdicts[names[0]][1][:300]}\n      {' '.join(names)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "targets", nargs="*", default=list(TARGETS), help="opencl, native, cuda, cuda-cpu, tune or tune-native"
    )
    parser.add_argument("-k", dest="pattern", default="", help="only the calls whose names match this regex")
    parser.add_argument("--failed", action="store_true", help="only the calls that failed on their last replay")
    parser.add_argument("--sample", type=int, default=100, help="how many calls to tune")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one call")
    parser.add_argument("--record", action="store_true", help="record the calls again")
    parser.add_argument("--folder", type=Path, default=cache_dir() / "loopy-suite", help="where the calls are kept")
    options = parser.parse_args()
    if strange := set(options.targets) - {*TARGETS, "cuda-cpu", "tune", "tune-native"}:
        parser.error(f"no target {strange.pop()!r}")
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if options.record or not (folder / "calls").exists():
        record(folder)
    calls = sorted((folder / "calls").glob("*.call"))
    os.environ.setdefault("LOOPWRIGHT_CACHE_DIR", str(cache_dir()))  # Workers then keep what they have built.
    is_sound = True
    with scratch_folder() as scratch:
        replay = Replayer(Path(scratch), options.timeout)
        for target in options.targets:
            file = folder / f"{target}.json"
            known = json.loads(file.read_text()) if file.exists() else {}
            chosen = sample(calls, options.sample) if target.startswith("tune") else calls
            chosen = [path for path in sorted(chosen) if re.search(options.pattern, path.stem)]
            if options.failed:
                chosen = [path for path in chosen if known.get(path.stem, [""])[0] not in GOOD]
            verdicts = {}
            for path in chosen:
                verdicts[path.stem] = verdict = replay(path, target)
                file.write_text(json.dumps(known | verdicts, indent=0))
                print("." if verdict[0] in GOOD else verdict[0][0].upper(), end="", flush=True)
            report(target, verdicts)
            is_sound &= all(verdict in (*GOOD, "refused") for verdict, _ in verdicts.values())
        replay.close()
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
