"""Inputs that pass through several layers, each of which could change a result silently."""

import io
import os
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import gpupca
from gpupca.errors import InputError
from gpupca.sources.files import open_files

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")
anndata = pytest.importorskip("anndata")

X = np.random.default_rng(0).standard_normal((60, 3)) * [3, 2, 1]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"], index=[f"row{index}" for index in range(len(X))])
LARGE = 2**60


def assert_variances(model, rows):
    expected = np.linalg.eigvalsh(np.atleast_2d(np.cov(rows.T)))[::-1]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-9)


def test_the_chunked_csv_reader_of_pandas_is_a_stream():
    with pd.read_csv(io.StringIO(FRAME.to_csv(index=False)), chunksize=7) as reader:
        assert_variances(gpupca.fit(reader), X)


def test_a_pandas_index_in_an_arrow_table_is_not_a_feature():
    table = pa.Table.from_pandas(FRAME.set_axis(np.arange(len(X)) ** 2))
    assert_variances(gpupca.fit(table), X)
    assert_variances(gpupca.fit(table.to_reader(7)), X)


def test_a_series_as_mask_is_matched_by_label():
    model = gpupca.fit(FRAME, mask=pd.Series({"c": True, "b": True, "a": False}))
    assert model.feature_names == ("b", "c")
    assert_variances(model, X[:, 1:])


@pytest.mark.parametrize("make_blocks", [list, iter])
def test_blocks_must_agree_on_their_mask(make_blocks):
    first, second = anndata.AnnData(FRAME), anndata.AnnData(FRAME)
    first.var["highly_variable"], second.var["highly_variable"] = [True, True, False], [False, True, True]
    with pytest.raises(InputError, match="differ in var"):
        gpupca.fit(make_blocks([first, second]))
    assert_variances(gpupca.fit(make_blocks([first, second]), mask="none"), np.r_[X, X])


def test_masks_of_nested_arrays_are_kept():
    rows = np.ma.masked_equal(np.where(np.arange(len(X))[:, None] == 17, -999, X), -999)
    nested = [list(rows[start : start + 10]) for start in range(0, len(X), 10)]
    assert_variances(gpupca.fit(nested, n_feature_axes=1, missing="drop"), np.delete(X, 17, axis=0))


@pytest.mark.parametrize("empty", [[], np.array([])], ids=["list", "array"])
def test_an_empty_vector_in_a_series_is_a_missing_sample(empty):
    assert_variances(gpupca.fit(pd.Series([empty, *X, empty]), missing="drop"), X)


@pytest.mark.parametrize(
    "data",
    [
        [[10**15 + Fraction(index, 7)] for index in range(9)],
        np.array([[str(LARGE + index)] for index in range(9)], object),
        pa.table({"a": [10**15 + Decimal(index) / 100 for index in range(9)]}).to_pandas(
            types_mapper=pd.ArrowDtype
        ),
    ],
    ids=["fractions", "strings", "arrow-decimals"],
)
def test_values_that_float64_would_round_are_refused(data):
    with pytest.raises(InputError, match="would round"):
        gpupca.fit(data)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_large_integers_are_checked_across_files_that_arrive_one_by_one(tmp_path, suffix):
    paths = [tmp_path / f"{offset}.{suffix}" for offset in (0, 100)]
    for path in paths:
        getattr(FRAME.assign(t=LARGE + int(path.stem)), f"to_{suffix}")(path)
    with pytest.raises(InputError, match="differ by only 100"):
        gpupca.fit(iter(paths))
    with pytest.raises(InputError, match="differ by only 100"):
        gpupca.PCA().partial_fit(paths[0]).partial_fit(paths[1])


@pytest.mark.parametrize(("blank", "suffix"), [("", ""), ("-999", ""), ("NA", ".0")])
def test_large_integers_below_a_long_run_of_missing_values_are_refused(tmp_path, blank, suffix):
    path = tmp_path / "late.csv"
    late_lines = "".join(f"{LARGE + index}{suffix},{index}\n" for index in range(50))
    path.write_text("t,x\n" + f"{blank},0.123456789\n" * 20_000 + late_lines)
    with pytest.raises(InputError, match="differ by only 49"):
        gpupca.fit(open_files(path, na_values=["-999"]), missing="drop")


def test_large_integers_after_missing_samples_are_refused_with_features_in_rows(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(f"name,a,b,c,d\nt,,,{LARGE},{LARGE + 9}\nx,1.5,2,7,3\n")
    with pytest.raises(InputError, match="differ by only 9"):
        gpupca.fit(path, features="rows", missing="mean")


def test_a_first_row_that_starts_a_range_is_ambiguous(tmp_path):
    np.savetxt(path := tmp_path / "range.csv", np.arange(80).reshape(10, 8), "%d", ",")
    with pytest.raises(InputError, match="--no-header"):
        gpupca.fit(path)


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_a_recursive_glob_counts_the_files_below_a_link_cycle_once(tmp_path):
    np.save(tmp_path / "a.npy", X)
    (tmp_path / "self").symlink_to(tmp_path)
    assert_variances(gpupca.fit(f"{tmp_path}/**/*.npy"), X)


@pytest.mark.parametrize(
    ("attributes", "is_applied"),
    [
        ({"valid_range": np.int16([-2000, 2000])}, True),
        ({"valid_max": np.int16(2000)}, True),
        ({"valid_range": [-20.0, 20.0]}, False),  # in unpacked units, against the CF conventions
    ],
)
def test_values_outside_the_valid_range_are_missing(tmp_path, attributes, is_applied):
    stored = (100 * X).astype(np.int16)
    stored[5, 1] = 9999
    with pytest.importorskip("h5py").File(path := tmp_path / "packed.h5", "w") as file:
        file.create_dataset("x", data=stored).attrs.update(attributes | {"scale_factor": 0.01})
    expected = np.delete(stored, [5] if is_applied else [], axis=0) * 0.01
    assert_variances(gpupca.fit(path, missing="drop"), expected)


def test_a_frame_without_the_fitted_vector_column_is_refused(tmp_path):
    frame = pd.DataFrame({"title": list(X), "body": list(X[:, ::-1])})
    frame.to_parquet(path := tmp_path / "vectors.parquet")
    model = gpupca.fit(open_files(path, key="body"))
    with pytest.raises(InputError, match="key='body'"):
        model.transform(frame[["title"]])
    np.testing.assert_allclose(model.transform(frame["body"].rename("query")), model.transform(path))


def test_an_estimator_with_feature_names_transforms_a_list_of_blocks():
    estimator = gpupca.PCA().fit(FRAME)
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_allclose(estimator.transform([X[:7], X[7:]]), estimator.transform(FRAME))


def test_pp_pca_takes_layout_options():
    expected = gpupca.pp.pca(X, 2)
    np.testing.assert_allclose(gpupca.pp.pca(X.T, 2, features="rows").T, expected, atol=1e-5)
    np.testing.assert_allclose(gpupca.pp.pca(X[:, :, None], 2, n_feature_axes=2), expected, atol=1e-5)


def test_pp_pca_weights_the_variance_of_uncentred_scores():
    weights = np.arange(len(X)) % 3
    scores, _, _, variance = gpupca.pp.pca(
        X + 1e5, 2, zero_center=False, sample_weight=weights, return_info=True, dtype="float64"
    )
    np.testing.assert_allclose(variance, scores.repeat(weights, axis=0).var(axis=0), rtol=1e-8)


def test_one_spectrum_beside_an_unnamed_axis_is_one_sample(tmp_path):
    spectra = FRAME.set_axis(pd.Index(400 + 2 * np.arange(len(X)), name="x"))
    spectra.to_csv(tmp_path / "all.csv")
    spectra[["b"]].to_csv(tmp_path / "one.csv")
    model, scores = gpupca.fit_transform(tmp_path / "all.csv", 2, features="rows")
    np.testing.assert_allclose(model.transform(tmp_path / "one.csv"), scores[:, 1:2])


def test_known_layouts_apply_to_parquet(tmp_path):
    pedigree = pd.DataFrame(dict.fromkeys(["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"], range(len(X))))
    pedigree.join(FRAME.reset_index(drop=True)).to_parquet(tmp_path / "genotypes.parquet")
    assert_variances(gpupca.fit(tmp_path / "genotypes.parquet"), X)
    FRAME.rename({"row59": "__no_feature"}).to_parquet(tmp_path / "counts.parquet")
    assert gpupca.fit(tmp_path / "counts.parquet", features="rows").feature_names == tuple(FRAME.index[:-1])


@pytest.mark.parametrize("batch_rows", [30, 1500, 5000])
def test_arrow_batches_of_any_size_keep_rows_and_labels_in_order(tmp_path, batch_rows):
    rows = np.random.default_rng(1).standard_normal((5000, 8))
    table = pa.table({"id": np.arange(len(rows)), "vector": list(rows)})
    with pa.ipc.new_file(path := str(tmp_path / "vectors.arrow"), table.schema) as writer:
        writer.write_table(table, batch_rows)
    chunks = list(open_files(path).iter_chunks_from(1 << 16, 0, 7, 7))
    np.testing.assert_array_equal(np.concatenate([chunk.data for chunk in chunks]), rows[7:])
    assert [value for chunk in chunks for value in chunk.labels["id"].to_pylist()] == list(range(7, 5000))


def test_a_batch_of_only_null_vectors_has_the_length_of_the_others(tmp_path):
    table = pa.table({"vector": [*X.tolist(), None, []]})
    nulls = table.slice(len(X))
    nulls.to_pandas().to_parquet(path := tmp_path / "nulls.parquet")
    model = gpupca.fit(table.to_reader(20), missing="drop")
    assert_variances(model, X)
    for data in (nulls, path):
        np.testing.assert_array_equal(model.transform(data), np.full((2, 3), np.nan))
        assert_variances(gpupca.PCA(missing="drop").partial_fit(X).partial_fit(data).model_, X)
    with pytest.raises(InputError, match="only null or empty"):
        gpupca.fit(nulls, missing="drop")


def test_a_model_of_images_takes_a_file_of_flattened_images(tmp_path):
    np.save(path := tmp_path / "flat.npy", X.reshape(-1, 6))
    model, scores = gpupca.fit_transform(X.reshape(-1, 2, 3), n_feature_axes=2)
    np.testing.assert_allclose(model.transform(path), scores)


def test_large_integers_in_a_sparse_file_beside_a_float_file_are_refused(tmp_path):
    header = "%%MatrixMarket matrix coordinate {} general\n2 1 2\n"
    (tmp_path / "a.mtx").write_text(header.format("integer") + f"1 1 {LARGE}\n2 1 {LARGE + 9}\n")
    (tmp_path / "b.mtx").write_text(header.format("real") + f"1 1 {LARGE}\n2 1 {LARGE}\n")
    with pytest.raises(InputError, match="differ by only 9"):
        gpupca.fit(tmp_path / "*.mtx")
