"""AnnData objects, and feature masks."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca.errors import InputError
from gpupca.sources import open_source
from tests.reference import assert_matches, compute_reference, to_numpy
from tests.sources.memory import read_chunks

anndata = pytest.importorskip("anndata")

COUNTS = np.random.default_rng(0).poisson(np.linspace(0.1, 3, 12), (80, 12)).astype("f8")
GENES = tuple(f"gene{index}" for index in range(12))
IS_VARIABLE = np.arange(12) % 3 > 0


def make_adata(matrix=COUNTS, **var_columns):
    adata = anndata.AnnData(matrix)
    adata.var_names = list(GENES)
    for name, values in var_columns.items():
        adata.var[name] = values
    return adata


@pytest.mark.parametrize("backed", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix], ids=["dense", "sparse"])
def test_anndata_is_data(convert, backed, device, tmp_path):
    adata = make_adata(convert(COUNTS))
    if backed:
        adata.write_h5ad(tmp_path / "a.h5ad")
        adata = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    model = gpupca.fit(adata, 4, device=device)
    assert model.feature_names == GENES
    assert_matches(model, COUNTS)
    chunks = list(read_chunks(adata, 1000))
    assert scipy.sparse.issparse(chunks[0].data) == (convert is not np.asarray)
    np.testing.assert_array_equal(np.vstack([to_numpy(chunk.data) for chunk in chunks]), COUNTS)
    expected = compute_reference(COUNTS).compute_scores(4)[:30]
    np.testing.assert_allclose(model.transform(adata[:30], device=device), expected, atol=1e-9)


def test_genes_are_matched_by_name():
    adata = make_adata(scipy.sparse.csr_matrix(COUNTS))
    scores = gpupca.fit(adata, 4).transform(adata[:, ::-1].copy())
    np.testing.assert_allclose(scores, compute_reference(COUNTS).compute_scores(4), atol=1e-9)


def test_the_mask_is_highly_variable_unless_another_is_chosen():
    adata = make_adata(highly_variable=IS_VARIABLE, other=~IS_VARIABLE, length=np.arange(12))
    for mask, expected in (
        (None, IS_VARIABLE),
        ("other", ~IS_VARIABLE),
        (~IS_VARIABLE, ~IS_VARIABLE),
        ("none", None),
    ):
        np.testing.assert_array_equal(open_source(adata, mask=mask).feature_mask, expected)
    np.testing.assert_array_equal(open_source(adata, names=GENES[::-1]).feature_mask, IS_VARIABLE[::-1])
    for mask in "absent", "length":
        with pytest.raises(InputError, match="use 'highly_variable', 'other', 'none'"):
            open_source(adata, mask=mask)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ("highly_variable", "only AnnData has"),
        (IS_VARIABLE[:5], r"in shape \(12,\)"),
        (np.arange(12), "one boolean for each feature"),
        (np.zeros(12, bool), "selects no feature"),
    ],
)
def test_invalid_masks_are_refused(mask, message):
    with pytest.raises(InputError, match=message):
        open_source(COUNTS, mask=mask)


def test_a_model_reads_the_layer_that_it_was_fitted_on(tmp_path):
    adata = make_adata(np.ones_like(COUNTS))
    adata.layers["counts"] = COUNTS
    adata.write_h5ad(tmp_path / "a.h5ad")
    model = gpupca.fit(gpupca.open_files(tmp_path / "a.h5ad", key="counts"), 4)
    np.testing.assert_allclose(model.transform(adata), compute_reference(COUNTS).compute_scores(4), atol=1e-9)
    with pytest.raises(InputError, match="no matrix 'counts'"):
        model.transform(make_adata())
