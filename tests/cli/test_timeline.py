import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def test_folders_in_natural_order(cli):
    for step, size in {0: 0, 200: 1e-6, 400: 0.1, 1000: 1e6, 1200: np.nan}.items():
        os.makedirs(f"run/checkpoint-{step}")
        save_file({"w": np.ones((3, 2)), "bias": np.array([0, size])}, f"run/checkpoint-{step}/model.safetensors")
    for paths in (["run"], sorted(Path("run").iterdir())):
        outcome = cli("timeline", *paths)
        found = outcome.report["timeline"]
        assert (outcome.code, found["last_clean"]) == (1, "run/checkpoint-400")
        assert found["first_warning"]["message"] == "absmax jumped from 0.1 to 1e+06, at [1]"
        assert found["first_nonfinite"]["file"] == "run/checkpoint-1200/model.safetensors"


def test_an_unreadable_checkpoint_is_never_the_safe_one(cli):
    np.save("w_1.npy", [1.0])
    Path("w_2.npy").touch()
    np.save("last.npy", [np.inf])
    outcome = cli("timeline", ".")
    assert (outcome.code, outcome.report["timeline"]["last_clean"]) == (2, "w_1.npy")
    assert [each["status"] for each in outcome.report["checkpoints"]] == ["clean", "unreadable", "nonfinite"]
    assert len(outcome.report["series"]) == 1


def test_a_slot_is_labelled_only_where_that_is_settled(cli):
    parameters = {"buffer": np.ones(2), "a": np.ones(2), "b": np.ones(3)}
    np.savez("step_1.npz", **parameters, **{"state.0.exp_avg": np.ones(2), "state.1.exp_avg": np.ones(3)})
    series = cli("timeline", "step_1.npz").report["series"]
    assert [(each["parameter"], each["inferred"]) for each in series[3:]] == [(None, False), ("b", True)]


def test_files_of_one_step_are_one_checkpoint(cli):
    for step, loss in ((100, 0.9), (200, 0.5), (300, 0.3)):
        np.savez(f"loss{loss}_step{step}_model.npz", w=[np.nan if step == 300 else 1])
        np.savez(f"optimizer_step{step}.npz", w=[np.inf if step >= 200 else 1])
    report = cli("timeline", ".").report
    assert ([each["step"] for each in report["checkpoints"]], report["timeline"]["last_clean"]) == (
        [100, 200, 300],
        "loss0.9_step100_model.npz",
    )


def test_optimizer_noise_is_no_jump(cli):
    for step, noise in enumerate([1e-26, 2e-26, 1e-21]):
        np.savez(f"step_{step}.npz", **{"state.0.exp_avg_sq": [1e-6], "state.1.exp_avg_sq": [noise]})
    assert cli("timeline", ".", "--strict").code == 0
