"""Fuzzes a parser with atheris: `python tests/fuzz/run.py TARGET -max_total_time=180`.

Without a TARGET, it lists them. Further flags are libFuzzer's.
"""

import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["tensorcheck"]), tempfile.TemporaryDirectory() as folder:
    from targets import TARGETS

    if len(sys.argv) < 2:
        sys.exit("\n".join(TARGETS))
    warnings.simplefilter("ignore")
    corpus, inputs = Path(folder, "corpus"), Path(folder, "inputs")
    corpus.mkdir(), inputs.mkdir()
    artifacts = f"-artifact_prefix={os.getcwd()}/"
    os.chdir(inputs)
    seeds, consume = TARGETS[sys.argv.pop(1)]()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
        consume(seed)  # Loads the readers, which are imported on use.
    atheris.Setup([*sys.argv, artifacts, str(corpus)], consume)
    atheris.Fuzz()
