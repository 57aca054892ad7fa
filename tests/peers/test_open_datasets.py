"""What a scientist holds in Python gets the verdict of its file."""

import dask.array
import h5py
import jax
import jax.numpy as jnp
import netCDF4
import numpy as np
import pandas as pd
import pytest
import torch
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck as tc

FIELD = np.random.default_rng(0).uniform(270, 300, (4, 5, 6)).astype("f4")
LAND = np.broadcast_to(FIELD[0] < 278, FIELD.shape)
SPREAD = LAND | (np.arange(4)[:, None, None] * 8 > FIELD[1] - 265)
MASKS = {"fixed": LAND, "moving": FIELD < 278, "spreading": SPREAD}
ENCODINGS = [{}, {"_FillValue": -999.0}, {"dtype": "i2", "scale_factor": 0.01, "add_offset": 285, "_FillValue": -32768}]


def dataset(mask, calendar="standard"):
    days = xarray.date_range("2020-01-01", periods=4, calendar=calendar)
    return xarray.Dataset({"t": (("day", "y", "x"), np.where(mask, np.nan, FIELD), {"units": "K"})}, {"day": days})


def judged(source):
    report = tc.scan(source).to_dict()
    [entry] = (each for each in report["files"][0]["tensors"] if each["name"].endswith("t"))
    return [each["rule"] for each in report["findings"]], report["errors"], entry


@settings(max_examples=20)
@given(st.sampled_from(list(MASKS)), st.sampled_from(ENCODINGS), st.sampled_from(["standard", "noleap"]))
def test_an_open_dataset(tmp_path_factory, course, encoding, calendar):
    folder = tmp_path_factory.mktemp("data")
    path, store = str(folder / "t.nc"), str(folder / "t.zarr")
    dataset(MASKS[course], calendar).to_netcdf(path, encoding={"t": dict(encoding)})
    dataset(MASKS[course], calendar).to_zarr(store, encoding={"t": dict(encoding)}, consolidated=False)
    rules = {"fixed": [], "moving": [] if encoding else ["nonfinite"], "spreading": ["spreading"]}[course]
    values = xarray.load_dataset(path)["t"].astype("f8")
    opened = [netCDF4.Dataset(path), xarray.open_dataset(path), xarray.open_dataset(path, chunks={"day": 1})]
    opened += [xarray.open_dataset(path, decode_cf=False), h5py.File(path), zarr.open_group(store)]
    for source in path, store, *opened:
        found, errors, entry = judged(source)
        assert (found, errors, entry["nan"] + entry["missing"]) == (rules, [], int(values.isnull().sum()))
        wanted = [float(each()) for each in (values.min, values.max, values.mean, values.std)]
        assert [entry[key] for key in ("min", "max", "mean", "std")] == pytest.approx(wanted, rel=1e-6)
        assert tc.diff(source, path, rtol=1e-6).ok
    assert opened[0]["t"].mask and opened[0]["t"].scale


def test_other_dates_differ():
    data = dataset(LAND)
    assert not tc.diff(data.assign_coords(day=data.day + np.timedelta64(1, "h")), data).ok


def test_a_missing_date(cli):
    dates = pd.to_datetime(["2020-01-01", None, "2020-01-03"])
    for encoding in {}, {"dtype": "f8"}:
        xarray.Dataset({"seen": ("station", dates)}).to_netcdf("s.nc", encoding={"seen": encoding})
        outcome = cli("scan", "s.nc", "--strict")
        assert (outcome.code, outcome.tensors["seen"]["missing"]) == (0, 1)
        assert outcome.tensors["seen"]["dates"] == ["2020-01-01", "2020-01-03"]
    assert tc.diff({"seen": pd.Series(dates).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")}, "s.nc").ok


def test_dask_is_read_chunk_by_chunk():
    sizes = []

    def note(block):
        sizes.append(block.size)
        return block

    array = dask.array.ones((8, 1 << 19), chunks=(1, -1)).map_blocks(note, meta=np.ones((0, 0)))
    with pytest.MonkeyPatch.context() as patch:
        compute = dask.array.Array.compute
        patch.setattr(dask.array.Array, "compute", lambda self, **_: sizes.append(self.size) or compute(self))
        assert tc.scan(array).to_dict()["totals"]["l2"] == 2048
    assert max(sizes) == 1 << 19


def test_check_numerics_keeps_gradients():
    x = torch.ones(2, requires_grad=True)
    tc.check_numerics(x * 3).sum().backward()
    assert x.grad.tolist() == jax.grad(lambda x: tc.check_numerics(x * 3).sum())(jnp.ones(2)).tolist() == [3, 3]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, lambda f: jax.jit(jax.grad(lambda x: f(x).sum()))])
def test_check_numerics_in_jax(transform):
    step = transform(lambda x: tc.check_numerics({"a": jnp.log(x), "b": 1}, "the loss")["a"])
    assert np.isfinite(step(jnp.ones(2))).all()
    with pytest.raises(Exception, match="the loss: a holds NaN"):
        step(jnp.array([1.0, -1.0])).block_until_ready()
    jax.clear_caches()
    jax._src.dispatch.runtime_tokens.clear()  # Or JAX raises the error again at exit.


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_check_numerics_in_compiled_pytorch(backend):
    step = torch.compile(lambda x: tc.check_numerics(x.log(), "the loss") * 2, backend=backend, fullgraph=True)
    x = torch.ones(2, requires_grad=True)
    step(x).sum().backward()
    assert x.grad.tolist() == [2, 2]
    with pytest.raises(tc.NumericsError, match=r"the loss: the tensor holds NaN: 1 NaN at \[1\]"):
        step(torch.tensor([1.0, -1.0], requires_grad=True))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda data: data.assign_attrs(featureType="GRID"),
        lambda data: data.assign(id=("site", [1, 2], {"cf_role": "timeseries_id"})),
        lambda data: data.rename(time="counter").rename_vars(counter="centered"),
        lambda data: data.isel(time=slice(None, None, -1)),
        lambda data: (
            data.rename(time="step").assign_coords(step=pd.to_timedelta(range(8), "h")).expand_dims(time=data.time[:1])
        ),
    ],
)
def test_a_blow_up_in_other_layouts(arrange):
    values = np.ones((8, 6, 7), "f4")
    for step in range(4, 8):
        values[step, 3:5, 3:step] = np.nan
    for field, rules in (values, ["spreading"]), (values[::-1], []):
        data = xarray.Dataset({"t": (("time", "y", "x"), field)}, {"time": pd.date_range("2024", periods=8)})
        arrange(data).to_netcdf("a.nc", encoding={"t": {"_FillValue": -999.0}})
        assert [each["rule"] for each in tc.scan("a.nc").to_dict()["findings"]] == rules


def test_a_missing_date_in_netcdf3():
    xarray.Dataset({"seen": ("n", np.array(["2024", "NaT"], "M8[ns]"))}).to_netcdf("a.nc", format="NETCDF3_64BIT")
    report = tc.scan("a.nc")
    assert (report.ok, report.to_dict()["totals"]["missing"]) == (True, 1)


@pytest.mark.parametrize(
    "transform", [torch.vmap, torch.func.grad, lambda f: torch.compile(torch.vmap(f), backend="aot_eager")]
)
def test_check_numerics_in_torch_func(transform):
    function = transform(lambda x: tc.check_numerics(x.log()).sum())
    assert function(torch.ones(2, 3)).isfinite().all()
    with pytest.raises(tc.NumericsError):
        function(-torch.ones(2, 3))
