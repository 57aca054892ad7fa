"""Parquet and Arrow, against pyarrow's own counts and statistics."""

import os
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorcheck as tc
from tensorcheck.files.formats.tables import columns


def write_arrow(table, path, new, rows, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)


WRITERS = {
    "t.parquet": lambda table, path, rows: pq.write_table(table, path, rows),
    "bare.parquet": lambda table, path, rows: pq.write_table(table, path, rows, write_statistics=False),
    "t.feather": lambda table, path, rows: write_arrow(table, path, pa.ipc.new_file, rows, compression="zstd"),
    "t.arrow": lambda table, path, rows: write_arrow(table, path, pa.ipc.new_stream, rows),
}
TYPES = {
    pa.float32(): st.floats(width=32),
    pa.float64(): st.floats(-1e100, 1e100) | st.just(np.nan),
    pa.int8(): st.sampled_from([-128, 0, 5, 127]),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.bool_(): st.booleans(),
}


def entries(source):
    report = tc.scan(source).to_dict()
    assert not report["errors"]
    return {each["name"]: each for file in report["files"] for each in file["tensors"]}


@settings(max_examples=60)
@given(st.data(), st.sampled_from(list(TYPES)), st.sampled_from(list(WRITERS)), st.integers(1, 9))
def test_counts_and_statistics(data, kind, path, rows):
    value = TYPES[kind] | st.none()
    row = st.fixed_dictionaries(
        {
            "flat": value,
            "matrix": st.lists(value, min_size=2, max_size=2),
            "ragged": st.lists(value, max_size=3),
            "nested": st.fixed_dictionaries(
                {"text": st.just("a"), "inner": st.lists(st.lists(value, max_size=2), max_size=2)}
            ),
        }
    )
    nested = pa.struct({"text": pa.string(), "inner": pa.list_(pa.list_(kind))})
    schema = pa.schema({"flat": kind, "matrix": pa.list_(kind), "ragged": pa.large_list(kind), "nested": nested})
    table = pa.Table.from_pylist(data.draw(st.lists(row, min_size=1, max_size=12)), schema)
    WRITERS[path](table, path, rows)
    wanted = {name: pc.list_flatten(table[name]) for name in ("matrix", "ragged")} | {"flat": table["flat"]}
    wanted["nested.inner"] = pc.list_flatten(pc.struct_field(table["nested"], "inner"), recursive=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "_PIECE_BYTES", data.draw(st.sampled_from([8, 1 << 20])))
        found, held = entries(path), entries(table)
        assert not tc.diff(path, table).to_dict()["totals"]["different"]
    for name, values in wanted.items():
        numbers = values.cast(pa.float64(), safe=False)
        finite = numbers.filter(pc.is_finite(numbers))
        for entry in found[name], held[name]:
            assert (entry["elements"], entry["missing"]) == (len(values), values.null_count)
            assert entry["nan"] == (pc.sum(pc.is_nan(numbers)).as_py() or 0)
            if len(finite):
                assert [float(entry["min"]), float(entry["max"])] == [pc.min(finite).as_py(), pc.max(finite).as_py()]
                assert entry["l2"] == pytest.approx(np.hypot.reduce(finite.to_numpy(), initial=0), rel=1e-9)


@pytest.mark.parametrize("path", WRITERS)
def test_other_types(path):
    table = pa.table(
        {
            "price": [Decimal("1.25"), None],
            "when": pa.array([0, None], pa.timestamp("ms", "UTC")),
            "half": pa.array(np.float16([1, 2]), mask=np.array([False, True])),
            "rows": pa.array([[1.0, 2.0], None], pa.list_(pa.float32())),
            "map": pa.array([[("a", 1.5)], [("b", 2.0), ("c", None)]], pa.map_(pa.string(), pa.float64())),
            "label": pa.array([7, 7]).dictionary_encode(),
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4))),
        }
    )
    WRITERS[path](table, path, 1)
    found = {name: (each["shape"], each["missing"], each["max"]) for name, each in entries(path).items()}
    assert found == {
        "price": ([2], 1, 1.25),
        "when": ([2], 1, 0),
        "half": ([2], 1, 1),
        "rows": ([2, 2], 2, 2),
        "map.value": ([3], 1, 2),
        "label": ([2], 0, 7),
        "image": ([2, 3, 4], 0, 1),
    }


@pytest.mark.parametrize("path", WRITERS)
def test_a_finding_names_the_row_and_a_cut_file_is_an_error(cli, path):
    WRITERS[path](pa.table({"x": [[1.0], [], None, [2.0, 3.0], [4.0, np.inf], [5.0]]}), path, 2)
    assert "in row 4" in cli("scan", path).said
    for cut in 8, 40:
        os.truncate(path, os.path.getsize(path) - cut)
        assert cli("scan", path).code == 2


def test_rows_of_other_lengths_differ():
    assert not tc.diff(pa.table({"x": [[1], [2, 3]]}), pa.table({"x": [[1, 2], [3]]})).ok


def test_a_dataset_of_hugging_face(cli):
    features = datasets.Features({"text": datasets.Value("string"), "x": datasets.Array2D((2, 2), "float32")})
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "x": [[[1, 2], [3, 4]], [[5, 6], [np.nan, 8]]]}, features)
    data.save_to_disk("data", num_shards=2)
    assert (cli("scan", "data").code, entries(data)["x"]["first_nonfinite"]) == (1, [1, 1, 0])
    Path("data/data-00001-of-00002.arrow").unlink()
    assert cli("scan", "data").code == 2


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_frame_gets_the_verdict_of_its_file(frame):
    data = frame({"text": ["a", "b", "c"], "vector": [[1.0, 2.0], None, [3.0, np.inf]], "ids": [[1], [2, 3], []]})
    (data.to_parquet if frame is pd.DataFrame else data.write_parquet)("t.parquet")
    assert entries(data) == entries("t.parquet") and entries(data)["vector"]["first_nonfinite"] == [2, 1]
    assert tc.scan(pl.DataFrame({"x": [1.0, None]})).ok


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_a_frame_is_compared_with_its_file_by_columns(convert):
    pq.write_table(pa.table({"x": [1.0, 2.0], "id": [1, 2]}), "a.parquet")
    assert tc.diff(convert({"x": [1.0, 2.0], "id": [1, 2]}), "a.parquet").ok
    assert not tc.diff("a.parquet", convert({"x": [1.0, 3.0], "id": [1, 2]})).ok


def test_a_partitioned_folder_may_have_empty_parts(cli):
    table = pa.table({"x": [1.0]})
    os.mkdir("data")
    pq.write_metadata(table.schema, "data/_common_metadata")
    pq.write_table(table[:0], "data/part-0.parquet")
    assert cli("scan", "data").code != 0
    pq.write_table(table, "data/part-1.parquet")
    assert cli("scan", "data").code == 0
    pq.write_table(table[:0], "data/test.parquet")
    assert cli("scan", "data").code == 1


@pytest.mark.parametrize(
    ("sound", "corrupt"),
    [(b"\x1c\x15\x0a\x19", b"\x1c\x15\x02\x19"), (b"\x25\x02\x18\x01x", b"\x25\x00\x18\x01x")],
    ids=["the row group says int32", "the schema says that there are no nulls"],
)
def test_metadata_on_which_pyarrow_would_abort_is_an_error(cli, sound, corrupt):
    pq.write_table(pa.table({"x": [1.0, None]}), "a.parquet", store_schema=False)
    data = Path("a.parquet").read_bytes()
    assert data.count(sound) == 1
    Path("a.parquet").write_bytes(data.replace(sound, corrupt))
    assert cli("scan", "a.parquet").code == 2
