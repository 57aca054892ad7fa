"""gradcheck on all of PyTorch's operator database, beside torch.autograd.gradcheck: `python operator_database.py`."""

import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch

import tensorcheck

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from peers import operators


def ours(case):
    try:
        result = tensorcheck.gradcheck(case.function, case.inputs)
    except Exception as error:
        return "exception", repr(error)
    return result.verdict, repr(result)


def pytorchs(case):
    def differentiable(*inputs):
        result = case.function(*inputs)
        return tuple(result) if isinstance(result, list | tuple) else result

    try:
        return "pass" if torch.autograd.gradcheck(differentiable, case.inputs, raise_exception=False) else "fail"
    except Exception:
        return "exception"


def is_small(case):
    """PyTorch's checker would take minutes for the few others."""
    outputs = operators.outputs(case.function(*case.inputs))
    return sum(x.numel() for x in (*case.inputs, *outputs)) <= 5000


def timed(check, case):
    start = time.process_time()
    return check(case), time.process_time() - start


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    right, mutated, seconds = Counter(), Counter(), Counter()
    for case in operators.cases():
        (verdict, said), own = timed(ours, case)
        other, theirs = timed(pytorchs, case) if is_small(case) else (None, 0)
        right[verdict] += 1
        if other == "pass":
            seconds.update(ours=own, pytorch=theirs)
        if verdict != "pass":
            print(case.name, said[:300], file=sys.stderr)
        for mutant in operators.mutants(case) if "--no-mutants" not in sys.argv else ():
            verdict, said = ours(mutant)
            mutated[verdict] += 1
            if verdict != "fail":
                print(mutant.name, said[:300], file=sys.stderr)
    print(f"{len(operators.operators())} ops, {right.total()} samples: {dict(right)}")
    print(f"{mutated.total()} mutants: {dict(mutated)}")
    ratio = seconds["ours"] / seconds["pytorch"]
    print(f"CPU time where PyTorch passes: {seconds['ours']:.1f} s, {ratio:.2f}× its {seconds['pytorch']:.1f} s")


if __name__ == "__main__":
    main()
