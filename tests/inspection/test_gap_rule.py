"""The rule on gaps over time, against a plain reading of its definition."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck as tc
from tensorcheck.core import boxes


def save(path, axis=0, chunks=None, fill=np.nan, times=True, **masks):
    """Each mask has time as its first axis."""
    with h5py.File(path, "w") as file:
        for name, mask in masks.items():
            values = np.where(mask, fill, 1).astype("f4")
            is_in_time = values.ndim > 2
            dataset = file.create_dataset(name, data=np.moveaxis(values, 0, axis * is_in_time), chunks=chunks)
            dataset.attrs["_FillValue"] = np.float32(fill)
            if is_in_time and times:
                dataset.dims[axis].label = "time"


def course_of(mask):
    is_empty = mask.all(axis=(1, 2)).tolist()
    start, end = is_empty.index(False), is_empty[::-1].index(False)
    if end > start:
        return "spreading"
    kept = mask[start : len(mask) - end]
    if len(kept) > 1 and (kept == kept[0]).all():
        return "fixed"
    return "spreading" if len(kept) > 2 and (kept[1:] >= kept[:-1]).all() else "moving"


@st.composite
def masks(draw):
    """A fixed mask, with a few changes."""
    steps, random = draw(st.integers(1, 6)), np.random.default_rng(draw(st.integers(0, 99)))
    mask = np.repeat(random.random((1, 3, 5)) < 0.3, steps, axis=0)
    for _ in range(draw(st.integers(0, 2))):
        start, cell = draw(st.integers(0, steps - 1)), (draw(st.integers(0, 2)), draw(st.integers(0, 4)))
        mask[(slice(start, draw(st.sampled_from([None, start + 1]))), *cell)] = draw(st.booleans())
    mask[: draw(st.integers(0, 2))] = mask[steps - draw(st.sampled_from([0, 0, 1, 2])) :] = True
    return mask


@settings(max_examples=120)
@given(masks().filter(lambda mask: mask.any() and not mask.all()), st.integers(0, 2), st.sampled_from([np.nan, -9.0]))
def test_the_verdict(mask, axis, fill):
    save("t.h5", axis, fill=fill, t=mask)
    course = course_of(mask)
    expected = [course == "fixed" or (course == "moving" and fill == fill), course != "spreading"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "BLOCK_VALUES", 4)
        patch.setattr("tensorcheck.files.formats.common.strided.BLOCK_VALUES", 4)
        assert [tc.scan("t.h5", allow_fill=flag).ok for flag in (None, True)] == expected
        assert [tc.timeline("t.h5", axis="time", allow_fill=flag).ok for flag in (None, True)] == expected
    assert tc.scan("t.h5", allow_fill=True, allow="t:spreading").ok
    paths = [f"step_{step}.h5" for step in range(len(mask))]
    for path, own in zip(paths, mask, strict=True):
        save(path, fill=fill, t=own)
    assert [tc.timeline(paths, allow_fill=flag).ok for flag in (None, True)] == expected


LAND = np.broadcast_to(np.eye(3, 5, dtype=bool), (4, 3, 5))


def test_the_time_and_place_at_which_they_spread(cli):
    mask = LAND.copy()
    mask[2:, 1, 4] = mask[3, 0] = True
    save("t.h5", axis=2, times=False, t=mask)
    with h5py.File("t.h5", "a") as file:
        for axis, (name, values) in enumerate(
            {"lat": [10, 20, 30], "lon": range(5), "when": [0, 1, 59.25, 60]}.items()
        ):
            file.create_dataset(name, data=np.float64(values)).make_scale()
            file["t"].dims[axis].attach_scale(file[name])
        file["when"].attrs.update(units="days since 2000-01-01", calendar="360_day")
    for command in ["scan"], ["timeline", "--axis=when"]:
        [finding] = cli(*command, "t.h5").report["findings"]
        assert finding["rule"] == "spreading" and "lat=20, lon=4, when=2000-02-30T06:00:00" in finding["message"]
    with h5py.File("t.h5", "a") as file:
        file.attrs["featureType"] = "timeSeries"
    assert [cli("scan", "t.h5").code, cli("scan", "t.h5", "--allow-fill").code] == [1, 0]


def test_a_field_without_time_needs_the_mask_of_another(cli):
    save("t.h5", t=LAND, depth=LAND[0], once=LAND[:1], other=~LAND[0])
    for flags in [], ["--exclude=t"]:
        assert [each["tensor"] for each in cli("scan", "t.h5", *flags).report["findings"]] == ["other"]


def test_an_axis_that_is_not_time_proves_nothing(cli):
    save("t.h5", times=False, t=LAND)
    assert [cli("scan", "t.h5").code, cli("scan", "t.h5", "--fixed-mask=t").code] == [1, 0]
    save("t.h5", times=False, t=LAND[:1])
    assert "one step" in cli("scan", "t.h5", "--fixed-mask=t").said


def test_a_mask_excuses_no_inf(cli):
    save("t.h5", t=LAND)
    with h5py.File("t.h5", "a") as file:
        file["t"][:, 0, 3] = np.inf
    assert cli("scan", "t.h5").code == 1


def test_timeline_follows_the_time_axis_of_a_single_file(cli):
    with h5py.File("run.h5", "w") as file:
        file["u"] = np.random.default_rng(0).normal(size=(12, 5)) * 10.0 ** np.arange(12)[:, None]
        file["u"].dims[0].label, file["u"].dims[1].label = "time", "x"
    outcome = cli("timeline", "run.h5")
    assert (outcome.code, len(outcome.report["checkpoints"])) == (1, 12)
    assert "blow-up" in outcome.rules


def test_a_mask_along_an_unknown_axis_gets_advice_that_hides_no_blow_up(cli):
    with h5py.File("run.h5", "w") as file:
        file["u"] = np.tile([np.nan, 1.0], (3, 1))
        file["u"].attrs["_FillValue"] = np.nan
        file["u"].dims[0].label, file["u"].dims[1].label = "t", "x"
    assert "timeline --axis NAME" in cli("scan", "run.h5").said
    assert cli("timeline", "run.h5", "--axis", "t").code == 0
