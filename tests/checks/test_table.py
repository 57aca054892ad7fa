from pathlib import Path

from tensorcheck.checks.table import RULES


def test_the_docs_list_every_rule():
    page = (Path(__file__).parents[2] / "docs/rules.md").read_text(encoding="utf-8")
    listed = [line for line in page.splitlines() if line.startswith("| `")]
    assert listed == [f"| `{rule.name}` | {rule.summary} |" for rule in RULES]
