import os

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck as tc

LAYOUTS = [
    ((40, 50), {}),
    ((40, 50), {"byteorder": ">", "bigtiff": True}),
    ((40, 50), {"compression": "zlib", "rowsperstrip": 7}),
    ((40, 50), {"compression": "lzw", "predictor": True, "tile": (16, 32)}),
    ((40, 50, 3), {"compression": "zstd", "photometric": "rgb", "tile": (16, 16)}),
    ((5, 40, 50), {"compression": "zlib", "planarconfig": "separate", "photometric": "minisblack"}),
    ((2, 5, 1, 20, 30), {"compression": "zlib", "photometric": "minisblack", "byteorder": ">"}),
    ((2, 5, 20, 30), {"compression": "zlib", "ome": True}),
    ((20, 20, 30), {"volumetric": True, "tile": (16, 16, 16)}),
]


@settings(max_examples=60)
@given(st.sampled_from(LAYOUTS), st.sampled_from(["f4", "f8", "i2"]), st.integers(0, 999))
def test_the_values_are_tifffiles(layout, kind, seed):
    (shape, options), random = layout, np.random.default_rng(seed)
    image = (100 * random.normal(size=shape)).astype(kind)
    image.flat[random.integers(image.size)] = 0 if kind == "i2" else np.inf
    tifffile.imwrite("a.tif", image, **options)
    image = tifffile.imread("a.tif")
    [entry] = tc.scan("a.tif").to_dict()["files"][0]["tensors"]
    assert (entry["shape"], entry["min"]) == (list(image.shape), image.min())
    assert entry["first_nonfinite"] == next(iter(np.argwhere(np.isinf(image)).tolist()), None)
    assert tc.diff("a.tif", np.asfortranarray(image)).to_dict()["totals"]["different"] == 0


@pytest.mark.parametrize(
    ("declared", "value", "codes"),
    [("-9999", -9999, [0, 0]), ("-3.40282e+38", np.finfo("f4").min, [0, 0]), ("nan", np.nan, [1, 0])],
)
def test_the_no_data_value(cli, declared, value, codes):
    tifffile.imwrite("a.tif", np.float32([[1, 2], [value, 4]]), extratags=[(42113, "s", 0, declared)])
    assert [cli("scan", "a.tif", *flags).code for flags in ([], ["--allow-fill"])] == codes
    assert cli("scan", "a.tif").tensors["a"]["min"] == 1


def test_pictures_in_a_folder_are_passed_over(cli):
    os.mkdir("m"), np.save("m/a.npy", np.ones(2)), tifffile.imwrite("m/photo.tif", np.ones((8, 8), "u1"))
    assert list(cli("scan", "m", "--strict").tensors) == ["a"]
    open("m/empty.tif", "w").close()
    assert cli("scan", "m").code == 2


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"metadata": None, "compression": "zlib"}])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_file_that_is_cut_short(cli, options, share):
    tifffile.imwrite("a.tif", np.random.default_rng(0).random((6, 30, 30)), **options)
    os.truncate("a.tif", int(share * os.path.getsize("a.tif")))
    assert cli("scan", "a.tif").code == 2


@pytest.mark.parametrize("options", [{}, {"tile": (16, 16)}, {"compressionargs": {"compression": "zstd"}}])
def test_a_nan_in_the_mask_of_lerc(cli, options):
    image = np.ones((20, 30), "f4")
    image[17, 6] = np.nan
    tifffile.imwrite("a.tif", image, compression="lerc", **options)
    assert "1 NaN at [17, 6]" in cli("scan", "a.tif").said


def test_absent_tiles_hold_the_no_data_value():
    tiles, no_data = iter([np.ones((16, 16), "f4"), None]), (42113, "s", 0, "-3.4028235e38")
    tifffile.imwrite("a.tif", tiles, shape=(16, 32), dtype="f4", tile=(16, 16), compression="zlib", extratags=[no_data])
    assert tc.scan("a.tif").to_dict()["totals"]["missing"] == 256


@pytest.mark.parametrize("pages", [2, 150])
def test_pages_that_lead_in_a_circle_are_an_error(cli, pages):
    tifffile.imwrite("a.tif", np.ones((pages, 2, 2), "f4"), photometric="minisblack", metadata=None)
    with tifffile.TiffFile("a.tif") as tiff:
        last, end = tiff.pages[-1].offset, tiff.pages.next_page_offset
    with open("a.tif", "r+b") as file:
        file.seek(end)
        file.write(last.to_bytes(4, "little"))
    outcome = cli("scan", "a.tif")
    assert outcome.code == 2 and "corrupt TIFF" in outcome.said
