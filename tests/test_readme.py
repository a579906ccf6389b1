import re
from pathlib import Path

import loopwright as lw

ROOT = Path(__file__).parents[1]


def test_the_example_runs_as_printed(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(example, names := {})
    exec(capsys.readouterr().out, printed := {})
    best = names["result"].best
    assert printed["tuned"].schedule(names["result"].baseline.schedule).code() == best.source


def test_the_reference_names_all_that_is_public():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\blw\.(\w+)", page)) == set(lw.__all__)
