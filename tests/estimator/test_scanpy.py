"""`gpupca.pp.pca`, against NumPy and, where it is installed, scanpy."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import gpupca
from gpupca.errors import InputError
from tests.reference import compute_reference, make_decaying

anndata = pytest.importorskip("anndata")

COUNTS = np.random.default_rng(0).poisson(np.exp(make_decaying(200, 80, mean=0) / 2)).astype("f4")
NORMALIZED = np.log1p(COUNTS / COUNTS.sum(axis=1, keepdims=True, dtype="f8") * 1e4)
IS_VARIABLE = np.arange(80) % 4 > 0


def make_adata():
    adata = anndata.AnnData(scipy.sparse.csr_matrix(COUNTS))
    adata.var["highly_variable"], adata.var["other"] = IS_VARIABLE, ~IS_VARIABLE
    adata.layers["normalized"], adata.obsm["X_other"] = NORMALIZED, NORMALIZED[:, :9].copy()
    return adata


@pytest.mark.parametrize("backed", [False, True])
def test_raw_counts_become_x_pca(backed, device, tmp_path):
    adata = make_adata()
    if backed:
        adata.write_h5ad(tmp_path / "counts.h5ad")
        adata = anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    assert gpupca.pp.pca(adata, 5, preprocess="lognorm", device=device) is None
    expected = compute_reference(NORMALIZED[:, IS_VARIABLE])
    assert adata.obsm["X_pca"].dtype == np.float32
    assert_allclose(adata.obsm["X_pca"], expected.compute_scores(5), atol=1e-3)
    assert_allclose(adata.varm["PCs"][IS_VARIABLE], expected.components[:5].T, atol=1e-4)
    assert not adata.varm["PCs"][~IS_VARIABLE].any()
    assert_allclose(adata.uns["pca"]["variance"], expected.variance[:5], rtol=1e-5)
    assert_allclose(
        adata.uns["pca"]["variance_ratio"], expected.variance[:5] / expected.variance.sum(), rtol=1e-5
    )
    assert adata.uns["pca"]["params"] == {"zero_center": True, "mask_var": "highly_variable"}
    assert_array_equal(adata.X[:].toarray(), COUNTS)
    adata.to_memory().write_h5ad(tmp_path / "result.h5ad")


@pytest.mark.parametrize(
    ("options", "X"),
    [
        ({"layer": "normalized", "mask_var": None}, NORMALIZED),
        ({"use": "layers.normalized", "mask": "var.other"}, NORMALIZED[:, ~IS_VARIABLE]),
        ({"layer": "normalized", "mask_var": ~IS_VARIABLE}, NORMALIZED[:, ~IS_VARIABLE]),
        ({"obsm": "X_other"}, NORMALIZED[:, :9]),
    ],
)
def test_the_input_and_the_mask_can_be_chosen(options, X):
    adata = make_adata()
    result = gpupca.pp.pca(adata, copy=True, key_added="mine", dtype="float64", **options)
    assert "mine" not in adata.obsm
    assert result.obsm["mine"].shape == (200, min(50, X.shape[1] - 1))
    assert_allclose(result.obsm["mine"][:, :3], compute_reference(X).compute_scores(3), atol=1e-9)


def test_a_matrix_gives_its_scores():
    scores, components, ratio, variance = gpupca.pp.pca(NORMALIZED, 3, zero_center=False, return_info=True)
    expected = compute_reference(NORMALIZED, center=False)
    assert_allclose(scores, expected.compute_scores(3), atol=1e-4)
    assert_allclose(components, expected.components[:3], atol=1e-9)
    assert_allclose(variance, expected.compute_scores(3).var(axis=0), rtol=1e-9)
    assert_allclose(ratio, variance / NORMALIZED.var(axis=0).sum(), rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "absent"}, "no matrix"),
        ({"layer": "normalized", "obsm": "X_other"}, "only one of"),
        ({"mask_var": "absent"}, "boolean column of var"),
        ({"out": "varm.scores"}, "must refer to obsm"),
        ({"n_comps": 61}, "60 or fewer"),
    ],
)
def test_a_refused_call_changes_nothing(options, message):
    adata = make_adata()
    with pytest.raises(InputError, match=message):
        gpupca.pp.pca(adata, **options)
    assert not adata.uns and not adata.varm and list(adata.obsm) == ["X_other"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_agrees_with_scanpy():
    scanpy, A = pytest.importorskip("scanpy"), pytest.importorskip("anndata.acc").A
    normalized = make_adata()
    scanpy.pp.normalize_total(normalized, target_sum=1e4)
    scanpy.pp.log1p(normalized)
    calls = [
        {},
        {"zero_center": False, "svd_solver": "arpack"},
        {"mask": None, "key_added": "mine"},
        {"mask": A.var["other"], "out": A.obsm["mine"]},
        {"mask": ~IS_VARIABLE, "out": {"embedding": A.obsm["a"], "loadings": A.varm["b"]}},
        {"use": A.layers["normalized"]},
        {"use": A.obsm["X_other"]},
    ]
    for options in calls:
        expected, actual = normalized.copy(), make_adata()
        scanpy.pp.pca(expected, 4, **options)
        gpupca.pp.pca(actual, 4, preprocess=None if "use" in options else "lognorm", **options)
        del expected.uns["log1p"]
        for member in "obsm", "varm", "uns":
            assert_same_values(getattr(actual, member), getattr(expected, member))


def assert_same_values(actual, expected):
    if hasattr(expected, "keys"):
        assert set(actual.keys()) == set(expected.keys())
        for key, value in expected.items():
            assert_same_values(actual[key], value)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        assert_allclose(actual, expected, rtol=1e-4, atol=2e-3 * np.abs(expected).max())
    else:
        assert_array_equal(actual, expected)
