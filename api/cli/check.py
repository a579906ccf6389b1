"""`loopwright check`."""

import argparse

from loopwright.cli import dump, subject, values
from loopwright.cli.report import Report, printable


def configure(parser: argparse.ArgumentParser) -> None:
    subject.configure(parser)
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="param=value", help="override the recipe's first start"
    )
    parser.add_argument("--device", metavar="D", help="check the code for this device, not for a generic one")
    parser.add_argument("--timeout", type=float, default=120, metavar="S", help="default: 120 seconds")
    parser.set_defaults(target="opencl")


def run(args: argparse.Namespace) -> Report:
    from loopwright.search.result import BASELINE, plain
    from loopwright.search.safety import check

    chosen, recipe, params, schedule = dump.candidate(args)
    program = schedule.program("opencl")
    given = values.pairs(args.settings, "elements=1000")
    sizes = {name: value for name, value in schedule.sizes.items() if name in given and name in program.size_names}
    findings = check(schedule, sizes=sizes, inputs=chosen.scalars, timeout=args.timeout)
    data = {
        "name": chosen.problem.name if chosen.problem else program.name,
        "recipe": recipe.name if recipe else BASELINE,
        "params": plain(params),
        "sizes": findings.sizes,
        "ok": findings.ok,
        "faults": list(findings.faults),
    }
    text = f"{recipe.describe(params) if recipe else BASELINE}: {findings}\n"
    return Report(data, printable(text), status=0 if findings.ok else 1)
