"""The hook, as pre-commit runs it."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas
import tifffile
import yaml
import zarr

(HOOK,) = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())


def hook_passes(*paths):
    subprocess.run(["git", "read-tree", "--empty"], check=True)
    subprocess.run(["git", "add", ".pre-commit-config.yaml", *paths], check=True)
    environment = os.environ | {"PRE_COMMIT_HOME": os.path.abspath(".git/hooks-cache")}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environment["PATH"]])
    done = subprocess.run([sys.executable, "-m", "pre_commit", "run"], env=environment, capture_output=True, text=True)
    assert ("NaN" if done.returncode else "Passed") in done.stdout, done.stdout + done.stderr
    return not done.returncode


def test_good_commits_pass_and_bad_ones_do_not():
    subprocess.run(["git", "init", "-q"], check=True)
    installed = HOOK | {"language": "system", "additional_dependencies": []}
    Path(".pre-commit-config.yaml").write_text(yaml.dump({"repos": [{"repo": "local", "hooks": [installed]}]}))
    Path("tensorcheck.toml").write_text(
        'strict = true\nexclude-file = "known.npy"\n[[rule]]\nfiles = "model.npz"\ntensors = "w"\nrequired = true\n'
    )
    for name, value in (("good", 1.0), ("bad", np.nan), ("known", np.nan)):
        np.save(name, [value])
        zarr.save_array(f"{name}.zarr", np.array([value, 2]))
    with h5py.File("bad.he5", "w") as file:
        file["x"] = [np.nan]
    pandas.DataFrame({"x": [np.inf]}).to_parquet("bad.parquet")
    tifffile.imwrite("bad.tif", np.float32([[np.nan, 1]]))
    assert hook_passes("good.npy", "good.zarr") and hook_passes("known.npy")
    assert not any(map(hook_passes, ["bad.npy", "bad.zarr/c", "bad.he5", "bad.parquet", "bad.tif"]))
