import documented


def test_the_examples_that_need_pytorch(text):
    examples = [
        each for page in documented.PAGES for each in documented.examples(page) if documented.needs_peers(each[1])
    ]
    assert examples
    for kind, example in examples:
        documented.run(kind, example, text)
