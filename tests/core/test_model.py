"""The model's members and maps, its file, and the three public steps."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import gpupca
from tests.hard_inputs import B, make_sparse, to_float32
from tests.reference import assert_matches, compute_reference, make_decaying, make_gaussian, to_numpy


def test_a_known_rotation_and_stretch_are_recovered(device):
    white = np.linalg.qr(B[:, :2] - B[:, :2].mean(axis=0))[0].T * np.sqrt(1999)
    rotation, stretch, mean = (
        np.array([[0.8, -0.6], [0.6, 0.8]]),
        np.array([3.0, 0.5]),
        np.array([[10.0], [-4.0]]),
    )
    X = rotation * stretch @ white + mean
    model = gpupca.fit(X, features="rows", device=device)
    np.testing.assert_allclose(model.rotation, rotation, atol=1e-12)
    np.testing.assert_allclose(model.stretch, stretch)
    np.testing.assert_allclose(model.mean, mean[:, 0])
    np.testing.assert_allclose(model.covariance(), np.cov(X))
    np.testing.assert_allclose(model.whiten(X, device=device), white, atol=1e-12)
    np.testing.assert_allclose(model.color(white, device=device), X)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "options", [{}, {"scale": True}, {"center": False}, {"center": False, "scale": True}], ids=str
)
def test_the_maps_match_their_formulas(options, dtype, device, to_device):
    X = make_decaying(70_000, 20, dtype)
    expected, atol = compute_reference(X, **options), 1e-4 if dtype == "f4" else 1e-9
    model = gpupca.fit(X, 3, device=device, **options)
    assert_matches(model, X, **options)
    mean = X.mean(axis=0, dtype="f8") * options.get("center", True)
    scale = X.std(axis=0, ddof=1, dtype="f8") if options.get("scale") else 1
    scores = expected.compute_scores(3)
    denoised = scores @ expected.components[:3] * scale + mean
    white = scores / np.sqrt(expected.variance[:3])
    pairs = [
        (model.transform, X, scores),
        (model.whiten, X, white),
        (model.denoise, X, denoised),
        (model.inverse_transform, scores, denoised),
        (model.color, white, denoised),
    ]
    for method, given, result in pairs:
        for data in given.astype(dtype), to_device(given.astype(dtype)):
            actual = method(data, device=device)
            assert actual.dtype == dtype
            assert np.abs(to_numpy(actual) - result).max() < atol
    matrix, bias = model.affine(whiten=True)
    assert np.abs(X @ matrix.T + bias - white).max() < atol
    np.testing.assert_allclose(
        model.explained_variance_ratio, expected.variance[:3] / expected.variance.sum(), rtol=1e-5
    )
    np.testing.assert_allclose(model.residual_stretch**2, expected.variance[3:].sum(), rtol=1e-4)


def test_no_components(device):
    model = gpupca.fit(B, 0, device=device)
    scores = model.transform(B, device=device)
    assert scores.shape == (2000, 0)
    for rows in model.inverse_transform(scores, device=device), model.denoise(B, device=device):
        np.testing.assert_allclose(rows, np.broadcast_to(B.mean(axis=0), B.shape))


def test_the_wrong_width_is_named():
    model = gpupca.fit(B, 2)
    with pytest.raises(ValueError, match="4 columns, and the model has 5 features"):
        model.transform(B[:, :4])
    with pytest.raises(ValueError, match="5 columns, and the model has 2 components"):
        model.inverse_transform(B)


def test_a_model_is_immutable():
    for model in gpupca.fit(B), pickle.loads(pickle.dumps(gpupca.fit(B))):
        with pytest.raises(AttributeError):
            model.stretch = None
        with pytest.raises(ValueError, match="read-only"):
            model.components[0, 0] = 1


def test_a_saved_model_is_the_same_model(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(B + 1.7e9, columns=["a", "é", "=1", "d d", ""])
    model = gpupca.fit(frame, 3, scale=True, missing="drop")
    model.save(tmp_path / "model")
    loaded = gpupca.load(tmp_path / "model")
    np.testing.assert_equal(vars(loaded), vars(model))
    np.testing.assert_array_equal(loaded.transform(frame), model.transform(frame))
    with np.load(tmp_path / "model", allow_pickle=False) as plain:
        np.testing.assert_array_equal(dict(plain)["explained_variance"], model.explained_variance)


class FailsIfUnpickled:
    def __reduce__(self):
        return pytest.fail, ("a model file was unpickled",)


@pytest.mark.parametrize(
    "change",
    [
        {"components": np.full((2, 5), np.nan)},
        {"components": np.zeros(5)},
        {"stretch": np.zeros(3)},
        {"scale": np.zeros(5)},
        {"missing": "other"},
        {"plan": "{"},
        {"shift": None},
        {"kind": None},
        {"shift": np.array([FailsIfUnpickled()])},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_corrupt_model_is_refused(change, tmp_path):
    path = tmp_path / "m.npz"
    gpupca.fit(B, 2).save(path)
    members = dict(np.load(path)) | change
    np.savez(path, **{name: value for name, value in members.items() if value is not None})
    with pytest.raises(ValueError, match=r"m\.npz is damaged"):
        gpupca.load(path)


def test_damaged_bytes_are_refused(tmp_path):
    path = tmp_path / "m.npz"
    gpupca.fit(B).save(path)
    whole = path.read_bytes()
    middle = whole.index(gpupca.load(path).components.tobytes()[:8])
    for damaged in b"", whole[: len(whole) // 2], whole[:middle] + b"x" * 8 + whole[middle + 8 :]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"m\.npz is damaged"):
            gpupca.load(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    np.savez(tmp_path / "m.npz", kind="model", format_version=99)
    with pytest.raises(ValueError, match="upgrade gpupca"):
        gpupca.load(tmp_path / "m.npz")


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def write_to_full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    (tmp_path / "m.npz").write_bytes(b"earlier")
    monkeypatch.setattr(np, "savez", write_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        gpupca.fit(B).save(tmp_path / "m.npz")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("m.npz", b"earlier")]


@pytest.mark.parametrize(
    "X", [B + 1.7e9, to_float32(B + 1e6), make_sparse(), np.rint(B).astype("i2")], ids=range(4)
)
def test_the_three_steps(X, device, to_device):
    expected, is_float32 = compute_reference(X), X.dtype == np.float32
    for data in X, to_device(X):
        centred, covariance = gpupca.center(data, device=device), gpupca.covariance(data, device=device)
        values, vectors = gpupca.eigh(covariance, device=device)
        for result in centred, covariance, values, vectors:
            assert type(result) is type(B if data is X else to_device(B))
            assert result.dtype == (np.float32 if is_float32 else np.float64)
        atol = 1e-5 if is_float32 else 1e-10
        np.testing.assert_allclose(to_numpy(centred), expected.centred, atol=atol)
        np.testing.assert_allclose(to_numpy(covariance), np.cov(expected.centred.T), atol=atol)
        np.testing.assert_allclose(to_numpy(values), expected.variance, atol=atol)
        np.testing.assert_allclose(to_numpy(vectors), expected.components.T, atol=atol)


def test_the_steps_take_features_in_rows():
    np.testing.assert_allclose(
        gpupca.center(B.T, features="rows"), compute_reference(B).centred.T, atol=1e-12
    )
    np.testing.assert_allclose(gpupca.covariance(B.T, features="rows"), np.cov(B.T), atol=1e-12)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [(make_gaussian(3, 4), "square"), (make_gaussian(3, 3), "symmetric"), (np.full((2, 2), np.nan), "NaN")],
)
def test_eigh_refuses_invalid_matrices(matrix, message, device):
    with pytest.raises(ValueError, match=message):
        gpupca.eigh(matrix, device=device)


def test_a_small_fit_loads_no_heavy_library():
    script = (
        "import sys, gpupca; assert 'numpy' not in sys.modules; gpupca.fit([[1, 2], [3, 5], [4, 4]]);"
        "print(*{'cupy', 'sklearn', 'scipy', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""
    )


def test_a_covariance_too_large_is_refused_up_front(device):
    with pytest.raises(gpupca.errors.BudgetError, match="1000000 features"):
        gpupca.covariance(np.zeros((2, 10**6)), device=device)
