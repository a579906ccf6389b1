"""The README and docs/: their examples run, their command lines parse and their links resolve."""

import ast
import functools
import inspect
import itertools
import operator
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import loopy as lp
import nbformat
import numpy as np
import pytest
from markdown_it import MarkdownIt

import loopwright as lw
from loopwright import cli
from loopwright.cli import subject, values
from loopwright.search import driver
from loopwright.search.dispatch import tuning

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *DOCS, *sorted((ROOT / "notebooks").glob("*.ipynb"))]
NOT_RUN = ("# Needs a GPU.\n", "# Needs a cluster with GPUs.\n", "# Needs Slurm.\n")
NEEDS_OPENCL, NEEDS_PYTORCH = "# Needs OpenCL.\n", "# Needs PyTorch.\n"
LARGEST_SIZE = 4


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.stem)


@functools.cache
def tokens(page, *kinds):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        text = "\n\n".join(cell.source for cell in nbformat.reads(text, 4).cells if cell.cell_type == "markdown")
    blocks = MarkdownIt().enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ())) if token.type in kinds]


def examples(page):
    """Each is padded, so that a traceback gives the line of the page."""
    fences = [fence for fence in tokens(page, "fence") if fence.info == "python"]
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences]


@pytest.fixture
def run(tmp_path, monkeypatch, device, as_default):
    """Runs a page in an empty folder with an empty store. Searches try one candidate, and library kernels are small."""
    get, size_set = lw.kernels.get, lw.kernels.size_set

    def small(name, /, **settings):
        problem = get(name, **settings)
        symbolic = problem.sizes.keys() & problem.settings.keys()
        return get(name, **settings | {size: min(problem.sizes[size], LARGEST_SIZE) for size in symbolic})

    def brief(search):
        return functools.wraps(search)(lambda *args, **options: search(*args, **options | {"budget": 1}))

    monkeypatch.setattr(lw.kernels, "get", small)
    monkeypatch.setattr(lw.kernels, "size_set", lambda *args: size_set(*args)[:1])
    monkeypatch.setattr(driver, "tune", brief(driver.tune))
    monkeypatch.setattr(tuning, "tune_sizes", brief(tuning.tune_sizes))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0}, raising=False)  # So that one builder starts.
    monkeypatch.setenv("LOOPWRIGHT_DATA_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    library = lw.kernels.catalog()
    not_run = NOT_RUN + (NEEDS_OPENCL,) * (device.target != "opencl") + (NEEDS_PYTORCH,) * (not find_spec("torch"))

    def run(page, **names):
        for example in examples(page):
            if example.lstrip().startswith(not_run):
                check_calls(example)
            else:
                exec(compile(example, page, "exec"), names)
        return names

    yield run
    for name in lw.kernels.catalog().keys() - library.keys():
        del lw.kernels.ENTRIES[name]


def check_calls(example):
    for call in ast.walk(ast.parse(example)):
        if isinstance(call, ast.Call) and re.fullmatch(r"lw(\.\w+)+", name := ast.unparse(call.func)):
            signature = inspect.signature(operator.attrgetter(name.removeprefix("lw."))(lw))
            signature.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


@each(filter(examples, DOCS))
def test_the_examples_run(page, run):
    run(page, __name__="__main__", lw=lw, lp=lp, np=np)


@pytest.mark.devices("opencl")
@each(page for page in DOCS if any(example.lstrip().startswith(NEEDS_OPENCL) for example in examples(page)))
def test_the_examples_that_need_opencl_run(page, run):
    run(page, __name__="__main__", lw=lw, lp=lp, np=np)


def test_the_readme_needs_nothing_else_and_prints_its_winner(run, capsys):
    result = run(README)["result"]
    exec(capsys.readouterr().out, printed := {})
    assert printed["tuned"].schedule(result.baseline.schedule).code("c") == result.best.source


def command_lines(page):
    lines = [line for code in tokens(page, "fence", "code_inline") for line in code.content.splitlines()]
    return [
        shlex.split(line.partition(" > ")[0], comments=True)[1:] for line in lines if line.startswith("loopwright ")
    ]


def options_of(command):
    return set(re.findall(r"--[\w-]+", cli.parser_of(command).format_help()))


@each(filter(command_lines, PAGES))
def test_the_command_lines_parse(page):
    for command, *words in command_lines(page):
        if command == "COMMAND":
            continue
        line = " ".join(words)
        assert set(re.findall(r"--[\w-]+", line)) <= options_of(command), f"{command} {line}"
        is_outline = not words or "[" in line
        args = None if is_outline else cli.parser_of(command).parse_intermixed_args(words)
        if args and hasattr(args, "kernel") and "." not in args.kernel:
            subject.load(args.kernel, values.settings(args.settings))


def test_every_option_is_documented():
    manual = set(re.findall(r"--[\w-]+", "".join(page.read_text(encoding="utf-8") for page in DOCS)))
    assert {option for command in cli.COMMANDS for option in options_of(command)} - manual == set()


def anchors(page):
    """As code hosts make them."""
    parts = tokens(page, "heading_open", "inline")
    headings = [text.content for before, text in itertools.pairwise(parts) if before.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves_and_the_readme_leads_to_every_page():
    broken, linked = [], set()
    for page in PAGES:
        for link in tokens(page, "link_open", "image"):
            url = urlsplit(link.attrs.get("href") or link.attrs["src"])
            target = (page.parent / url.path).resolve() if url.path else page
            linked.add((page, target))
            if not url.scheme and not (target.exists() and (not url.fragment or url.fragment in anchors(target))):
                broken.append(f"{page.name}: {url.geturl()}")
    assert broken == []
    assert [page.name for page in DOCS if (README, page) not in linked] == []


def test_the_reference_names_all_that_is_public():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\blw\.(\w+)", page)) == set(lw.__all__)
