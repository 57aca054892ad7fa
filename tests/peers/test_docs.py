from pathlib import Path

import documented
import pytest

EXAMPLES = {
    page.name: examples
    for page in documented.PAGES
    if (examples := [each for each in documented.examples(page) if documented.needs_peers(each[1])])
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_that_need_pytorch(page, text):
    for kind, example in EXAMPLES[page]:
        documented.run(kind, example, text)


def test_the_cure_in_the_training_guide_works(text):
    [change] = [
        example for kind, example in documented.examples(documented.ROOT / "docs/guides/training.md") if kind == "diff"
    ]
    before, after = (line[1:] for line in change.splitlines())
    Path("fixed.py").write_text((documented.ROOT / "samples/siamese.py").read_text().replace(before, after))
    documented.run("sh", "tensorcheck trace fixed.py", text)
