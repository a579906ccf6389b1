"""`loopwright dump`."""

import argparse
import contextlib

from loopwright.backends.profiles import PROFILES
from loopwright.cli import files, options
from loopwright.cli.report import Report
from loopwright.common.errors import Error, InputError
from loopwright.common.files import as_path, write_text
from loopwright.wording import printable


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_candidate(parser)
    parser.add_argument("--target", choices=["opencl", "cuda", "c"], help="default: the device's, or else opencl")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", metavar="D", help="write for this device, not for a generic one")
    where.add_argument(
        "--arch", choices=list(PROFILES), help=f"write for such a GPU; for CUDA by default {options.ARCH}"
    )
    parser.add_argument("--out", metavar="DIR", help="write the source, launches and schedule there; for CUDA, PTX too")
    parser.add_argument("--steps", action="store_true", help="with --out: also write the source after each step")
    parser.add_argument("--all", action="store_true", help="with --out: also write every candidate that --set leaves")


def run(args: argparse.Namespace) -> Report:
    if (args.steps or args.all) and args.out is None:
        raise InputError("--steps and --all write several files: add --out DIR")

    from loopwright.backends.export.formats import SOURCE_SUFFIXES
    from loopwright.cli import candidate, dump_cuda, dump_series

    chosen = candidate.load(args, args.device or args.arch or (options.ARCH if args.target == "cuda" else None))
    schedule = chosen.schedule
    target = args.target or schedule.device.target
    program, suffix = schedule.program(target), SOURCE_SUFFIXES[target]
    source = program.source if program.source.endswith("\n") else f"{program.source}\n"
    data = {**chosen.to_dict(target), "target": target, "source": source}
    if args.out is None:
        return Report(data, source)
    texts = {suffix: source, ".program.json": program.to_json()}
    with contextlib.suppress(Error):  # A function that no other process can import has no such form.
        texts[".schedule.py"] = schedule.to_python()
    texts |= dump_series.texts(args, chosen, target, suffix)
    remarks = ""
    if target == "cuda":
        compiled, data["resources"], remarks = dump_cuda.compiled(schedule)
        texts |= compiled
    paths = [str(as_path(args.out) / f"{files.stem(data['name'])}{ending}") for ending in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        write_text(path, text)
    return Report({**data, "files": paths}, "", printable("".join(f"wrote {path}\n" for path in paths) + remarks))
