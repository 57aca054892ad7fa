import tomllib
from pathlib import Path


def test_the_extra_all_has_every_extra_for_users():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for_users = extras.keys() - {"all", "test", "peers", "lint"}
    assert set(extras["all"]) == {requirement for name in for_users for requirement in extras[name]}
