import json
import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorcheck.features.timeline.metric_trends import bad_readings


def test_folders_in_natural_order(cli):
    for step, size in {0: 0, 200: 1e-6, 400: 0.1, 1000: 1e6, 1200: np.nan}.items():
        os.makedirs(f"run/checkpoint-{step}")
        save_file({"w": np.ones((3, 2)), "bias": np.array([0, size])}, f"run/checkpoint-{step}/model.safetensors")
    for paths in (["run"], sorted(Path("run").iterdir())):
        outcome = cli("timeline", *paths)
        found = outcome.report["timeline"]
        assert (outcome.code, found["last_clean"]) == (1, "run/checkpoint-400")
        assert found["first_warning"]["message"].startswith(
            "the tensor blew up: absmax jumped from 0.1 to 1e+06, at [1]"
        )
        assert found["first_nonfinite"]["file"] == "run/checkpoint-1200/model.safetensors"


def test_an_unreadable_checkpoint_is_never_the_safe_one(cli):
    np.save("w_1.npy", [1.0])
    Path("w_2.npy").touch()
    np.save("last.npy", [np.inf])
    outcome = cli("timeline", ".")
    assert (outcome.code, outcome.report["timeline"]["last_clean"]) == (2, "w_1.npy")
    assert [each["status"] for each in outcome.report["checkpoints"]] == ["clean", "unreadable", "nonfinite"]
    assert len(outcome.report["series"]) == 1


def test_a_slot_is_labelled_only_where_its_parameter_is_certain(cli):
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


def states(outcome):
    """A letter for each checkpoint: clean, warning, failed, nonfinite or unreadable."""
    return "".join(each["status"][0] for each in outcome.report["checkpoints"])


def both_ways(cli, sizes, *flags):
    """The states of a field with these sizes, as files and along an axis."""
    field = np.outer(sizes, [1, -0.5, 0.1])
    os.mkdir("run")
    for step, values in enumerate(field):
        np.savez(f"run/{step}.npz", u=values)
    np.save("u.npy", field)
    found = states(cli("timeline", "run", *flags))
    assert states(cli("timeline", "u.npy", "--axis", "0", *flags)) == found
    return found


T = np.arange(40.0)
HEALTHY = {
    "a ramp from zero": 1e5 * T,
    "a ramp from nearly zero": 1e-9 + 1e7 * T,
    "a cubic ramp": T**3,
    "an oscillation": 50 * np.sin(T / 3 + np.pi),
    "a decay": 1e8 * 0.3**T,
    "a residual that comes back": 10 ** -np.abs(20 - np.abs(T - 20)),
    "a mode that saturates": 1 / (1 + 1e8 * np.exp(-T)),
    "a front that arrives": np.exp(-100 / (T + 1)),
    "a source that is switched on": np.maximum(T - 20, 0),
    "slow growth": 1.1**T,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_field_is_quiet(cli, name):
    assert set(both_ways(cli, HEALTHY[name])) == {"c"}


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        (50.0 ** T[:6], "cfffff"),
        ([1, 1.1, 1, 1.1, 3, 9, 27, 81, 243], "ccccwwwww"),
        ([0, 1, 1, 1, 10, 100, 1000], "ccccwww"),
        ([1, 1, 1, 3, 1, 9, 2, 27, 5, 81, 9, 243], "cccwwwwwwwww"),
        ([1, 1, 1, 500, 500, 500], "cccwww"),
        ([1, 2, 2.2, 2.3, 2.4, 2.4, 2.4, 2.4, 20, 200], "ccccccccww"),
        ([1, 1, 1, 20, 1e9], "cccff"),
        ([1, 1, 1, 30, np.nan], "cccwn"),
        ([1, 1, 1.2, np.inf, 1], "cccnw"),
        ([0, 1e-3, 1e3, 1e9, 1e15], "cffff"),
        ([1, 1e30, 2e30, 3e30], "cfff"),
    ],
)
def test_growth_is_dated_from_where_it_leaves_the_range(cli, sizes, wanted):
    assert both_ways(cli, sizes) == wanted


def test_a_condition_holds_at_every_step(cli):
    assert both_ways(cli, [1, 2, 5, 2, 6], "--assert", "absmax < 4", "--assert", "zeros == 0") == "ccfwf"
    outcome = cli("timeline", "u.npy", "--axis", "0", "--assert", "global_norm < 3", "--assert", "elements == 3")
    assert (outcome.code, outcome.report["timeline"]["last_clean"]) == (1, "u.npy:[1]")
    assert len(outcome.report["findings"]) == 1


def test_a_warning_has_its_own_headline(cli, text):
    both_ways(cli, [1, 1, 1e4])
    assert text("timeline", "run").out.startswith("WARNING  the run shows a warning sign; resume from run/1.npz")
    np.savez("run/0.npz", u=[np.nan])
    assert "the first checkpoint is already bad" in text("timeline", "run").out


def test_an_unclear_order_is_asked_for(cli):
    for name, value in (("02-01-2024", 1), ("01-02-2024", np.nan)):
        np.savez(f"{name}.npz", u=[value])
    assert "Name the checkpoints in order" in cli("timeline", ".").said
    outcome = cli("timeline", "02-01-2024.npz", "01-02-2024.npz")
    assert states(outcome) == "cn" and "in the order given" in outcome.report["notes"][0]


@pytest.mark.parametrize("pattern", ["run/{0}_{1}.npy", "run/{0}/{1}.npy", "run/out/t{1}/{0}.npy"])
def test_each_variable_has_its_own_series(cli, pattern):
    for step in range(4):
        for name, size in (("p", 1e5), ("q", 1e-3 if step < 3 else 10)):
            path = Path(pattern.format(name, step))
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, np.full(3, size))
    outcome = cli("timeline", "run")
    assert (states(outcome), len(outcome.report["series"])) == ("cccw", 2)


def test_a_checkpoint_that_lacks_a_rank_is_not_the_safe_one(cli):
    for step, rank in [(1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (4, 0), (4, 1)]:
        np.savez(f"step{step}_rank{rank}.npz", u=[np.nan if step == 4 else 1.0])
    outcome = cli("timeline", ".")
    assert (states(outcome), outcome.report["timeline"]["last_clean"]) == ("ccwn", "step2_rank0.npz")


@pytest.mark.parametrize("pattern", ["step_{}/T", "data/{}/meshes/T", "T/{}", "t={}.5/T"])
def test_groups_are_steps(cli, pattern):
    with h5py.File("out.h5", "w") as file:
        file["mesh"] = [0.0, 1]
        for step, size in {0: 1, 9: 1, 10: 1e4, 100: np.inf}.items():
            file[pattern.format(step)] = [size, 0.5]
    assert states(cli("timeline", "out.h5")) == "ccwn"


def test_layers_are_not_steps(cli):
    with h5py.File("model.h5", "w") as file:
        file["layers/0/w"], file["layers/1/w"] = [1.0], [1e4]
    assert states(cli("timeline", "model.h5")) == "c"


def ocean(path, values, first_hour=0, fill=None):
    with h5py.File(path, "w") as file:
        file["T"] = values
        if fill is not None:
            file["T"].attrs["_FillValue"] = fill
        axes = {"time": first_hour + 6.0 * np.arange(len(values)), "lat": [-3.0, 0], "lon": [40.0, 41, 42]}
        for axis, (name, ticks) in enumerate(axes.items()):
            file[name] = ticks
            file[name].make_scale(name)
            file["T"].dims[axis].attach_scale(file[name])
        file["time"].attrs["units"], file["lat"].attrs["units"] = "h", "degrees_north"


def test_an_axis_has_coordinates_and_may_go_on_in_another_file(cli):
    values = np.ones((6, 2, 3))
    ocean("part1.h5", values)
    values[2:, 0, 2] = np.nan
    ocean("part2.h5", values, first_hour=36)
    for axis in ("time", "0"):
        outcome = cli("timeline", ".", "--axis", axis, "--assert", "absmax < 2")
        assert "first NaN at time=48 h, lat=-3, lon=42" in outcome.said
        assert (states(outcome), outcome.report["timeline"]["last_clean"]) == ("c" * 8 + "n" * 4, "part2.h5:time=42 h")
    assert [each["step"] for each in outcome.report["checkpoints"]] == list(range(12))
    assert states(cli("timeline", "part2.h5")) == "ccnnnn"
    assert "The dimensions are time, lat and lon" in cli("timeline", "part1.h5", "--axis", "depth").said


@pytest.mark.parametrize("fill", [np.nan, -999.0])
def test_a_mask_is_quiet_until_it_spreads(cli, fill):
    values = np.ones((6, 2, 3))
    values[:, 0, 0] = fill
    ocean("masked.h5", values, fill=fill)
    values[4:, 1] = fill
    ocean("spreading.h5", values, fill=fill)
    found = [states(cli("timeline", name, "--axis", "time", "--allow-fill")) for name in ("masked.h5", "spreading.h5")]
    assert found == ["cccccc", "ccccff" if fill == fill else "ccccnn"]


def trainer_run(losses, every, **further):
    log = [{"step": at + 1, "loss": loss} | {k: v[at] for k, v in further.items()} for at, loss in enumerate(losses)]
    for step in range(every, len(losses) + 1, every):
        os.makedirs(folder := f"run/checkpoint-{step}")
        save_file({"weight": np.ones((2, 2))}, f"{folder}/model.safetensors")
        Path(folder, "trainer_state.json").write_text(json.dumps({"log_history": log[:step]}))


@pytest.mark.parametrize(
    ("losses", "norms", "wanted"),
    [
        ([11, 6, 4, 3, 3, 7.5, 7.4, 7.6, 7.5, 7.5], None, "ccwww"),
        ([3, 2, 2, 2, 2, 1.3e7, 2, 2], None, "ccww"),
        ([3, 2, 2, 40, 2, 2, 2, 2], None, "cwcc"),
        ([3, 2, 2, 6, 2, 2, 2, 2.9], None, "cccc"),
        ([0, 1e-5, 1e-3, 0.01, 0.02, 0.04], None, "ccc"),
        ([3, 2, 2, 2, 0, 0], [1, 1, 1, 1, np.nan, np.nan], "ccw"),
        ([3, 2, 2, 2, 2, 2], [np.inf, np.inf, 1, 1e9, 1, np.inf], "ccc"),
        ([3, 2, 2, 2, 2, 2], [1, 1, 1, 1, 1e4, 1e5], "ccw"),
        ([np.nan, np.nan], None, "f"),
    ],
)
def test_the_trainers_log(cli, losses, norms, wanted):
    trainer_run(losses, 2, **({"grad_norm": norms} if norms else {}))
    outcome = cli("timeline", "run")
    assert states(outcome) == wanted
    assert outcome.report["checkpoints"][0]["loss"] in (losses[1], "NaN")


@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_a_noisy_loss_is_quiet(noise):
    random = np.random.default_rng(0)
    for _ in range(200):
        losses = (0.5 + 4 * np.exp(-np.arange(200) / 20)) * random.lognormal(0, noise, 200)
        assert not any(bad.is_lasting for bad in bad_readings("loss", losses[: random.integers(30, 200)]))


def test_the_final_model_is_last(cli):
    trainer_run([3, 2, 2, 2], 2)
    save_file({"weight": np.full((2, 2), np.nan)}, "run/model.safetensors")
    outcome = cli("timeline", "run")
    assert (states(outcome), outcome.report["timeline"]["last_clean"]) == ("ccn", "run/checkpoint-4")


@pytest.mark.parametrize(("sizes", "wanted"), [([1e9, 1e9], "ww"), ([1, 0, 1], "cwc")])
def test_huge_and_zeroed_weights(cli, sizes, wanted):
    for step, size in enumerate(sizes):
        save_file({"fc.weight": np.full((2, 2), float(size))}, f"step{step}.safetensors")
    assert states(cli("timeline", ".")) == wanted


def test_values_identify_a_slot_or_its_candidates_are_listed(cli):
    random = np.random.default_rng(0)
    weights, order = {name: random.normal(size=(32, 32)) for name in "abcd"}, "cadb"
    for step in (1, 2):
        momenta = {name: random.normal(size=(32, 32)) for name in "abcd"}
        weights |= {name: weights[name] - 0.01 * (momenta[name] + random.normal(size=(32, 32))) for name in "ac"}
        slots = {f"state.{number}.exp_avg": momenta[name] for number, name in enumerate(order)}
        np.savez(f"step{step}.npz", **weights, **slots)
    found = [(each["parameter"], each.get("candidates")) for each in cli("timeline", ".").report["series"][4:]]
    assert found == [("c", None), ("a", None), (None, ["b", "d"]), (None, ["b", "d"])]


@pytest.mark.parametrize(
    ("size", "correlation", "moves_at", "wanted"),
    [
        (32, 0, 1, "a"),
        (16, 0, 1, None),
        (1024, 0.25, 1, "a"),
        (1024, 0.75, 1, None),
        (32, 0, 8, "a"),
        (32, 0, 9, None),
    ],
)
def test_how_much_evidence_identifies_a_slot(cli, size, correlation, moves_at, wanted):
    """Parameter a moves against the momentum once, and scores sqrt(size). Parameter b scores a share of that."""
    momentum = (-1.0) ** np.arange(size)
    rival = np.where(np.arange(size) < size * (1 - correlation) / 2, -momentum, momentum)
    for step in range(moves_at + 1):
        rate = 0.1 if step == moves_at else 0
        np.savez(f"step{step}.npz", a=1 - rate * momentum, b=1 - rate * rival, **{"state.0.exp_avg": momentum})
    assert cli("timeline", ".").report["series"][2]["parameter"] == wanted


def test_the_first_three_findings_locate_the_largest_value(cli):
    np.savez("run.npz", **{name: [[1, 2.0], [900, 1000]] for name in "abcd"})
    findings = cli("timeline", "run.npz", "--axis", "0").report["findings"]
    assert ["largest at [1, 1]" in each["message"] for each in findings] == [True, True, True, False]


def test_an_axis_of_over_a_million_steps_is_refused(text):
    np.save("u.npy", np.zeros(1_000_001, "f2"))
    outcome = text("timeline", "u.npy", "--axis", "0")
    assert outcome.code == 2 and "the axis has 1,000,001 steps" in outcome.out


@pytest.mark.parametrize(
    ("offset", "sizes", "wanted"),
    [
        (101325, [30, 30, 30, 3e5, 3e5], "cccww"),
        (290, [0.1, 0.1, 0.1, 0.4, 1.6, 6.4, 25.6], "cccwwww"),
        (290, [1e-9, 1e-8, 1e-7, 1e-6, 1e-5], "ccccc"),
        (0, [0, 0, 1e30, 1e30], "ccww"),
        (0, [2e30, 1, 1], "www"),
        (0, [2e33, 2e33, 2e33], "ccc"),
    ],
)
def test_a_field_with_a_large_mean_or_no_baseline(cli, offset, sizes, wanted):
    np.save("u.npy", offset + np.outer(sizes, [1, -1, 0.1]))
    assert states(cli("timeline", "u.npy", "--axis", "0")) == wanted


@pytest.mark.parametrize(
    "metrics",
    [
        lambda losses: {"loss": np.mean(losses[-1:])},
        lambda losses: {"train_losses": losses},
        lambda losses: {"history": {"loss": list(np.float32(losses))}},
        lambda losses: {"amp": {"scale": 65536.0 if losses[-1] < 9 else 1e-9, "growth_factor": 2.0}},
    ],
)
def test_metrics_in_a_pickle(cli, metrics):
    losses = [1.0, 0.5, 0.4, 300.0, 900.0]
    for step in range(len(losses)):
        Path(f"{step}.pkl").write_bytes(pickle.dumps({"w": np.ones(2), **metrics(losses[: step + 1])}))
    assert states(cli("timeline", ".")) == "cccww"


def test_restarts_follow_each_other(cli):
    for name in ("run1/u_0", "run1/u_10", "run2/u_20", "run2/u_30"):
        os.makedirs(os.path.dirname(name), exist_ok=True)
        np.save(name, [np.nan if "30" in name else 1])
    assert cli("timeline", ".").report["timeline"]["last_clean"] == "run2/u_20.npy"


def test_files_beside_each_other_share_their_times(cli):
    ocean("a.h5", np.ones((2, 2, 3)))
    ocean("b.h5", np.full((2, 2, 3), np.nan))
    assert cli("timeline", ".", "--axis", "time").report["findings"][0]["file"] == "b.h5:time=0 h"
    ocean("b.h5", np.ones((2, 2, 3)), first_hour=12)
    assert "Name the files in order" in cli("timeline", ".", "--axis", "time").said


def test_a_bias_that_drifts_with_the_steps_is_still_healthy(cli):
    for step, size in {10: 0.013, 20: 0.029, 30: 2.5, 40: 17}.items():
        save_file({"bias": np.full(2, size), "weight": np.full((2, 2), 0.07)}, f"step{step}.safetensors")
    assert states(cli("timeline", ".")) == "ccww"
