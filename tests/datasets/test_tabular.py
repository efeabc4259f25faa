import json
import subprocess
import sys

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from google.protobuf import struct_pb2, text_encoding
from support import ROOT, rows_of

from loaderspec import DataError, Loader
from loaderspec.datasets import tabular
from loaderspec.datasets._tables.sources import ParquetTable
from loaderspec.datasets.tabular import Cast, Categorify, EmbeddingOperator, FillNull, Flatten, Padding


def features(source, **options):
    [(found, _)] = Loader(tabular.spec(source, shuffle=False, drop_last=False, **options), 10**6)
    return {name: value.tolist() for name, value in found.items()}


def write(path, group=None, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return path


def test_values_are_never_changed():
    big = 2**63 - 1
    table = pa.table({"id": [big, None], "x": [1.5, None], "tags": [None, [big, None]]})
    found = features(table, transforms=[FillNull(-1, ["id", "tags"])])
    assert (found["id"], found["tags__values"], found["tags__offsets"]) == ([big, -1], [big, -1], [0, 0, 2])
    assert np.isnan(found["x"][1])
    with pytest.raises(DataError, match="'id' has nulls.*FillNull"):
        tabular.spec(table)
    with pytest.raises(DataError, match="Cast cannot take column 'id'"):
        features(table, columns=["id"], transforms=[FillNull(0), Cast("float64", "id")])


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_shuffled_integers_keep_their_value_and_type_whatever_each_row_group_holds(tmp_path, dtype):
    limits = np.iinfo(dtype)
    edges = [sign * (2**bits + step) for bits in (0, 7, 8, 15, 16, 31, 32) for step in (-1, 0, 1) for sign in (1, -1)]
    ids = np.repeat([edge for edge in edges if limits.min <= edge <= limits.max] + [limits.min, limits.max], 4)
    path = write(tmp_path / "a.parquet", 4, row=np.arange(len(ids)), id=ids.astype(dtype))
    batches = [batch for batch, _ in Loader(tabular.spec(path, drop_last=False, window=4), 8)]
    assert sum(len(batch["id"]) for batch in batches) == len(ids)
    for batch in batches:
        np.testing.assert_array_equal(batch["id"].numpy(), ids[batch["row"]].astype(dtype), strict=True)


def test_every_real_column_reads_like_pyarrow_or_names_its_remedy(real_data):
    def flat(value):
        return [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]

    read = 0
    for path in (real_data / "parquet").glob("*.parquet"):
        table = pq.ParquetFile(path).read()
        for name in table.column_names:
            try:
                found = features(path, columns=[name])
            except DataError as error:
                assert repr(name) in str(error)
                remedies = [Categorify(), Flatten(), FillNull(-7)] + [
                    Cast("float64" if "decimal" in str(error) else "int64", name)
                ] * ("Cast" in str(error))
                assert "struct" in str(error) or features(path, columns=[name], transforms=remedies)
                continue
            expected = [np.nan if value is None else value for value in flat(table[name].to_pylist())]
            np.testing.assert_array_equal(found.get(name, found.get(f"{name}__values")), expected)
            read += 1
    assert read >= 18
    assert len(features(real_data / "parquet/repeated_no_annotation.parquet", columns=["id"])["id"]) == 6


@pytest.mark.filterwarnings("error")
def test_a_column_without_a_name_is_passed_over_in_silence_only_as_an_index_or_as_spacing(tmp_path):
    (tmp_path / "spaced.csv").write_text(",a,,b,\n0,1,,2,\n1,3,,4,\n")
    assert features(tmp_path / "spaced.csv") == {"a": [1, 3], "b": [2, 4]}
    (tmp_path / "full.csv").write_text("a,b,\n1,2,\n3,4,7\n")
    with pytest.raises(DataError, match="line 3: column 3 holds data but has no name"):
        features(tmp_path / "full.csv")


def test_real_csv_reads_like_pandas(real_data):
    path = real_data / "goodbooks/books.csv"
    frame = pandas.read_csv(path, keep_default_na=False)
    spec = tabular.spec(path, columns=["book_id", "average_rating", "title"], transforms=[Categorify()], shuffle=False)
    found, _ = Loader(spec, 10_000).peek()
    assert (found["book_id"].tolist(), found["average_rating"].tolist()) == (
        frame.book_id.tolist(),
        frame.average_rating.tolist(),
    )
    assert [spec.dataset.categories["title"][index - 3] for index in found["title"]] == frame.title.str.strip().tolist()


@pytest.mark.parametrize(
    "content",
    [
        "id,x,ok\n9007199254740993,1.5,true\n2,NA,FALSE\n",
        "Export;;\n\nid;x;ok\r\n9007199254740993;1,5;True\r\n;;\r\n2;;False\r\n",
        'id,x,ok\n9007199254740993,"1,50",true\n+2,,false',
    ],
)
def test_csv_types_and_decimal_commas(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    np.testing.assert_equal(features(tmp_path), {"id": [2**53 + 1, 2], "x": [1.5, np.nan], "ok": [True, False]})


def test_doubtful_csv_numbers_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("a;b;c\n1,234;1;9007199254740993\n7;oops;0.5\n8;2;1\n")
    with pytest.raises(DataError, match="'1,234' in column 'a' could be"):
        tabular.spec(tmp_path)
    assert features(tmp_path, columns=["a"], decimal=",") == {"a": [1.234, 7, 8]}
    with pytest.raises(DataError, match="'b' would become categories.*line 3 holds 'oops'"):
        tabular.spec(tmp_path, columns=["b"], decimal=",", transforms=[Categorify()])
    for column, message in ("b", "line 3 holds 'oops'"), ("c", "holds string"):
        with pytest.raises(DataError, match=message):
            tabular.spec(tmp_path, columns=[column], decimal=",")


def test_hive_partitions_and_natural_order(tmp_path):
    for day in 10, 2:
        (tmp_path / f"day={day}").mkdir()
        write(tmp_path / f"day={day}/part.parquet", x=[day + 1])
    (tmp_path / "_metadata").write_text("not data")
    assert features(tmp_path) == {"x": [3, 11], "day": [2, 10]}


def test_bad_files_are_named(tmp_path):
    with pytest.raises(DataError, match="has no data files"):
        tabular.spec(tmp_path)
    first, second = write(tmp_path / "a.parquet", 500, x=range(1000)), write(tmp_path / "b.parquet", x=["a"])
    with pytest.raises(DataError, match="'x': int64 in .*a.parquet, but string in .*b.parquet"):
        tabular.spec([first, second])
    content, start = (
        bytearray(first.read_bytes()),
        pq.ParquetFile(first).metadata.row_group(1).column(0).dictionary_page_offset,
    )
    content[start : start + 50] = b"\xff" * 50
    first.write_bytes(content)
    with pytest.raises(DataError, match="a.parquet: row group 1 is corrupt"):
        list(Loader(tabular.spec(first), 100))


@pytest.fixture
def decoded(monkeypatch):
    blocks, read = [], ParquetTable.read
    monkeypatch.setattr(
        ParquetTable, "read", lambda self, block, columns: blocks.append(block) or read(self, block, columns)
    )
    return blocks


def test_ranks_and_resumes_decode_only_their_share_and_sorted_labels_mix(tmp_path, decoded):
    path = write(tmp_path / "a.parquet", 500, id=range(64_000), y=np.arange(64_000) // 32_000)
    spec = tabular.spec(path, labels="y", order="blocks")
    batches = list(Loader(spec, 256))
    assert sorted(torch.cat([found["id"] for found, _ in batches]).tolist()) == list(range(64_000))
    assert max(abs(labels.float().mean() - 0.5) for _, labels in batches) <= 1 / 16
    assert len(decoded) <= 128 * 1.2
    for rank in 0, 5:
        decoded.clear()
        assert len(list(Loader(spec, 250, rank=rank, world_size=8))) == 256
        assert len(decoded) <= 128 / 4
    decoded.clear()
    loader = Loader(spec, 256, prefetch_factor=0)
    loader.seek(0, 200)
    assert rows_of(loader.peek()) == rows_of(batches[200])
    assert len(decoded) <= 32


def test_categories_carry_to_validation():
    train = tabular.spec(pa.table({"c": ["b", "a", None]}), transforms=[Categorify()])
    found = features(
        pa.table({"c": [["b", None, "new"]]}), transforms=[Categorify()], categories=train.dataset.categories
    )
    assert found["c__values"] == [4, 1, 2]


@pytest.mark.parametrize("form", ["json", "pbtxt"])
@pytest.mark.parametrize("shape", [(), (1,), (2,), (3, 4)])
def test_merlin_schemas_give_labels_and_shapes(tmp_path, form, shape):
    values = np.arange(5 * int(np.prod(shape))).reshape(5, *shape)
    (tmp_path / "train").mkdir()
    write(tmp_path / "train/a.parquet", x=values.tolist(), y=range(5), unlisted=list("abcde"))
    extra = {"_dims": [[0, None], *shape]}
    if form == "json":
        (tmp_path / ".merlin").mkdir()
        listed = [{"name": "x", "annotation": {"extraMetadata": [extra]}, "intDomain": {"isCategorical": True}}]
        (tmp_path / ".merlin/schema.json").write_text(
            json.dumps({"feature": [*listed, {"name": "y", "annotation": {"tag": ["TARGET"]}}]})
        )
    else:
        packed = struct_pb2.Struct()
        packed.update(extra)
        value = text_encoding.CEscape(packed.SerializeToString(), False)
        x = f'name: "x" int_domain {{ is_categorical: true }} annotation {{ extra_metadata {{ value: "{value}" }} }}'
        (tmp_path / "schema.pbtxt").write_text(
            f'feature {{ {x} }}\nfeature {{ name: "y" annotation {{ tag: "target" }} }}'
        )
    loader = tabular.Loader(tmp_path / "train", 5)
    found, labels = loader.peek()
    assert (list(found), found["x"].tolist(), labels.tolist()) == (["x"], values.tolist(), [0, 1, 2, 3, 4])
    assert (loader.cat_names, loader.label_names, loader.input_schema["x"].shape) == (["x"], ["y"], (None, *shape))


@pytest.fixture
def hundred(tmp_path):
    return write(tmp_path / "a.parquet", 13, a=range(100), b=np.arange(100.0))


def ids(batches):
    return [row for found, _ in batches for row in found["a"].tolist()]


@pytest.mark.parametrize("size", [10, 9, 8])
@pytest.mark.parametrize("drop_last", [False, True])
def test_merlin_loader_gives_every_row(hundred, size, drop_last):
    assert ids(tabular.Loader(hundred, size, drop_last=drop_last)) == list(range(100 - 100 % size * drop_last))


def test_merlin_loader_members(hundred):
    loader = tabular.Loader(hundred, 8, labels="b")
    assert ids([loader.peek()]) == ids([next(loader)]) == list(range(8))
    assert (len(loader), ids([loader[99]])) == (13, list(range(8, 16)))
    with pytest.raises(RuntimeError):
        loader.input_schema = loader.input_schema
    loader.stop()
    assert ids(loader) == list(range(100))
    assert loader.epochs(1) is loader
    assert (len(loader.epochs(5)), ids(loader.epochs(5))) == (63, list(range(100)) * 5)
    with pytest.raises(ValueError, match="Expected a schema"):
        loader.input_schema = ["a"]
    loader.input_schema = loader.input_schema.select_by_name("a")
    assert list(loader.schema) == list(loader.output_schema) == ["a"]
    assert next(loader.map(lambda found, labels: (found, labels, 3)))[1:] == (None, 3)
    assert loader.array_lib() is np
    with pytest.raises(ValueError, match="0 rows"):
        tabular.Loader(pandas.DataFrame({"a": []}), 2)
    with pytest.raises(TypeError):
        tabular.Loader(hundred, 2, transforms=["pad"])


def test_merlin_settings_take_effect_or_are_refused(hundred):
    loader = tabular.Loader(hundred, 8)
    loader.batch_size, loader.drop_last = 30, True
    assert [len(found["a"]) for found, _ in loader] == [30, 30, 30]
    loader.shuffle = True
    first = ids(loader)
    loader.batch_size = 30
    assert sorted(first) != first != ids(loader)
    loader.shuffle, loader.global_size, loader.global_rank = False, 2, 1
    assert ids(loader) == list(range(30, 60))
    with pytest.raises(DataError, match="batch_size must be"):
        loader.batch_size = 0
    with pytest.raises(AttributeError, match="transforms cannot change"):
        loader.transforms = []
    loader.peek()
    with pytest.raises(RuntimeError, match="Call stop"):
        loader.batch_size = 4
    assert loader.batch_size == 30


def test_a_mark_among_numbers_is_a_null_and_any_other_stray_cell_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("loaderspec._storage.text._PIECE", 16)
    (tmp_path / "a.csv").write_text("x,zip\n" + "5,02134\n" * 9 + "?,10001\n#DIV/0!,10001\n")
    found = features(tmp_path, transforms=[Categorify(), FillNull(-1)])
    assert found == {"x": [5] * 9 + [-1, -1], "zip": [3] * 9 + [4, 4]}
    (tmp_path / "a.csv").write_text("x,y\n" + "5,1\n" * 9 + "more than one can count,1\n")
    with pytest.raises(DataError, match="'x' would become categories. .* line 11 holds 'more"):
        features(tmp_path, transforms=[Categorify()])
    assert features(tmp_path, transforms=[Categorify(), Categorify("x")])["x"] == [3] * 9 + [4]


def test_merlin_ranks_share_one_shuffle(hundred):
    def rank(index, seed):
        return ids(tabular.Loader(hundred, 5, shuffle=True, seed_fn=lambda: seed, global_size=2, global_rank=index))

    assert sorted(rank(0, 1) + rank(1, 1)) == list(range(100))
    assert rank(0, 1) != rank(0, 2)


def test_merlin_lists_padding_and_embeddings():
    frame = pandas.DataFrame({"id": [[1, 2, 3, 4, 5], [], [9, 9, 9, 9], [20, 1]]})
    loader = tabular.Loader(frame, 2)
    assert [found["id__offsets"].tolist() for found, _ in loader] == [[0, 5, 5], [0, 4, 6]]
    assert [found["id__lengths"].tolist() for found, _ in loader.make_tensors(frame, use_row_lengths=True)] == [
        [5, 0],
        [4, 2],
    ]
    look_up = EmbeddingOperator(np.array([[0.5, 1], [2, 3]]), id_lookup_table=np.array([20, 1]), unknown_value=-1)
    assert features(frame, transforms=[look_up])["embeddings__values"][-3:] == [[-1, -1], [0.5, 1], [2, 3]]
    padded = tabular.Loader(frame, 4, transforms=[Padding(3, 7), look_up])
    assert padded.peek()[0]["id"].tolist() == [[1, 2, 3], [7, 7, 7], [9, 9, 9], [20, 1, 7]]
    assert {name: field.shape for name, field in padded.output_schema.items()} == {
        "id": (None, 3),
        "embeddings": (None, 3, 2),
    }


KERAS = """
import sys, tempfile, pathlib, numpy as np
sys.path.append("../scripts")
from loaderspec import Loader, to_tf_dataset
from loaderspec.datasets import synthetic, tabular
import cases, keras

data = to_tf_dataset(Loader(synthetic.spec(256, 4, data_type="separable"), 32))
model = keras.Sequential([keras.layers.Dense(2)])
model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
assert model.fit(data, epochs=3, verbose=0).history["accuracy"][-1] > 0.99

table = Loader(tabular.spec(cases.table_of(6), columns=["id", "tags"], labels="y", shuffle=False), 3)
features, labels = list(to_tf_dataset(table, ["tags"], "y"))[1]
assert (features["tags__values"].numpy().tolist(), labels.numpy().tolist()) == ([4, 5, 5], [1.5, 2, 2.5])
# TensorFlow has no type for a list with a tensor for each row.
for make in set(cases.CASES.values()) - {cases.user_lists}:
    with tempfile.TemporaryDirectory() as folder:
        spec = make(pathlib.Path(folder))
        assert sum(1 for _ in to_tf_dataset(Loader(spec, 5))) == sum(1 for _ in Loader(spec, 5))
"""


@pytest.mark.slow
def test_keras_fits_and_every_spec_converts():
    # In a process of its own: TensorFlow's threads would not survive the forks of other tests.
    result = subprocess.run([sys.executable, "-c", KERAS], cwd=ROOT / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_codes_stay_codes_in_validation_and_partitions(tmp_path):
    (tmp_path / "a.csv").write_text("zip,x\n10001,1\n")
    assert features(tmp_path, transforms=[Categorify()], categories={"zip": ["02134", "10001"]})["zip"] == [4]
    (tmp_path / "wider.csv").write_text("zip,x,z\n1,1,1\n")
    with pytest.raises(DataError, match="wider.csv has a column 'z'"):
        tabular.spec(tmp_path)
    for store in "007", "7":
        (tmp_path / f"stores/store={store}").mkdir(parents=True)
        write(tmp_path / f"stores/store={store}/a.parquet", x=[1])
    assert sorted(features(tmp_path / "stores", transforms=[Categorify()])["store"]) == [3, 4]


def test_a_column_of_tensors_keeps_its_shape_unless_its_axes_are_in_doubt(tmp_path):
    def read_back(values):
        pq.write_table(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}), tmp_path / "a.parquet")
        return Loader(tabular.spec(tmp_path, shuffle=False, drop_last=False), 5).peek()[0]["x"].tolist()

    tensors = np.arange(120, dtype=np.float32).reshape(5, 2, 3, 4)
    for values in tensors, tensors.transpose(0, 3, 2, 1):
        assert read_back(values) == values.tolist()
    with pytest.raises(DataError, match="ascontiguousarray"):
        read_back(tensors.transpose(0, 2, 3, 1))
