"""`loopwright check`."""

import argparse

from loopwright.cli import files, options, values
from loopwright.cli.report import Report
from loopwright.wording import printable


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_candidate(parser)
    parser.add_argument("--device", metavar="D", help="check the code for this device, not for a generic one")
    parser.add_argument("--inputs", metavar="I", help="small input arrays by name, as for tune")
    parser.add_argument("--timeout", type=values.seconds, default=120, metavar="S", help="default: 120 seconds")


def run(args: argparse.Namespace) -> Report:
    from loopwright.cli import candidate
    from loopwright.search.checks.races import check
    from loopwright.search.trial import BASELINE

    chosen = candidate.load(args, args.device)
    schedule, given = chosen.schedule, values.settings(args.settings)
    symbolic = schedule.program("opencl").size_names
    sizes = {name: value for name, value in schedule.sizes.items() if name in given and name in symbolic}
    inputs = {**files.inputs(args.inputs), **chosen.subject.scalars}
    findings = check(schedule, sizes=sizes, inputs=inputs, timeout=args.timeout)
    data = {**chosen.to_dict("opencl"), "sizes": findings.sizes, "ok": findings.ok, "faults": list(findings.faults)}
    text = f"{chosen.recipe.describe(chosen.params) if chosen.recipe else BASELINE}: {findings}\n"
    return Report(data, printable(text), status=0 if findings.ok else 1)
