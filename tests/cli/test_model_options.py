"""A model repeats its fit: `transform` needs no option again."""

import random
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import gpupca
from tests.cli.helpers import EXPECTED, B, expect_failure, expect_success, run_command
from tests.files.helpers import format_table, make_list_array, write_xlsx
from tests.reference import make_gaussian

DATA = np.round(np.exp(make_gaussian(60, 6) / 2) * [9, 7, 5, 4, 3, 2], 2)
OTHER = DATA[::-1] * 3  # stored beside it, where a forgotten option would find it
NAMES = list("abcdef")


def save_npy(rng):
    layout = rng.choice(["", "--features rows", "--n-feature-axes 2", "--columns 2,1,0,5", "--exclude 0"])
    np.save("t.npy", DATA.T if "rows" in layout else DATA.reshape(60, 2, 3) if "axes" in layout else DATA)
    return f"t.npy {layout}"


def save_text(rng):
    has_header = rng.random() < 0.5
    text = format_table(DATA, "|", range(400, 406)).replace(".", ",")
    lines = text.splitlines()
    lines[7] = "|".join(["-999", *lines[7].split("|")[1:]])
    Path("t.txt").write_text("Résumé\n" + "\n".join(lines) + "\n", "utf-16")
    options = "--sep | --decimal , --encoding utf-16 --skip-rows 1 --na-values -999"
    return f"t.txt {options} --{'' if has_header else 'no-'}header --missing {rng.choice(['mean', 'drop'])}"


def save_table(rng):
    pd.DataFrame(DATA, columns=NAMES).to_csv("t.csv", index_label="id")
    return "t.csv " + rng.choice(["--columns f,a,c,b", "--exclude b", "--columns id,a,b,c"])


def save_workbook(rng):
    write_xlsx("t.xlsx", {"2023": [NAMES, *OTHER.tolist()], "2024": [NAMES, *DATA.tolist()]})
    return "t.xlsx --key 2024"


def save_vectors(rng):
    pq.write_table(pa.table({"u": make_list_array(OTHER), "v": make_list_array(DATA)}), "t.parquet")
    return "t.parquet " + rng.choice(["--key v", "--columns v", "--exclude u", "--key v --columns 3,2,1,0"])


def save_hdf5(rng):
    with h5py.File("t.h5", "w") as file:
        file["first"], file["second"] = OTHER, DATA
    return "t.h5 --key second " + rng.choice(["", "--exclude 1,2"])


def save_anndata(rng):
    genes = pd.DataFrame({"highly_variable": np.arange(6) < 4, "other": np.arange(6) > 1}, NAMES)
    anndata.AnnData(OTHER, var=genes, layers={"counts": scipy.sparse.csr_matrix(DATA)}).write_h5ad("t.h5ad")
    return "t.h5ad --key counts " + rng.choice(["", "--mask none", "--mask other", "--exclude a"])


INPUT_WRITERS = [save_npy, save_text, save_table, save_workbook, save_vectors, save_hdf5, save_anndata]


@pytest.mark.parametrize("seed", range(42))
def test_transform_of_the_training_input_gives_the_scores_of_the_fit(seed):
    rng = random.Random(seed)
    reading = INPUT_WRITERS[seed % len(INPUT_WRITERS)](rng)
    if "--na-values" not in reading or "drop" in reading:  # a missing value has no row norm
        reading += rng.choice(["", " --preprocess l2", " --preprocess log1p", " --preprocess lognorm"])
    flags = [
        flag for flag in ("--whiten", "--normalize-scores", "--scale", "--no-center") if rng.random() < 0.4
    ]
    if rng.random() < 0.4:
        np.save("w.npy", np.arange(1.0, 1 + expect_success("fit", reading, "--dry-run")["n_features"]))
        flags += ["--feature-weight", "w.npy"]
    fitted = expect_success("reduce", reading, flags, "-k 2 -o fitted.npy --model m.npz")
    expect_success("accumulate", reading, "-o s.npz")
    expect_success(
        "fit s.npz", flags, "-k 2 -o merged.npz", ["--features", "rows"] * ("rows" in reading.split())
    )

    path, expected = reading.split()[0], np.load("fitted.npy")
    summary = expect_success("transform m.npz", path, "-o again.npy")
    np.testing.assert_array_equal(np.load("again.npy"), expected)
    assert summary["variance_kept"] == pytest.approx(sum(fitted["explained_variance_ratio"]))
    for name in ("m.npz", "merged.npz"):
        np.testing.assert_allclose(gpupca.load(name).transform(path), expected, atol=1e-7)


def test_explicit_option_overrides_the_stored_one():
    np.save("b.npy", B)
    expect_success("reduce b.npy -k 2 --whiten --normalize-scores -o scores.npy --model m.npz")
    assert expect_success("info m.npz")["whiten"] and "whitened" in run_command("info m.npz")[1]
    assert not expect_success("transform m.npz b.npy --no-whiten --no-normalize-scores -o scores.npy")[
        "whiten"
    ]
    np.testing.assert_allclose(np.load("scores.npy"), EXPECTED.compute_scores(2), atol=1e-10)

    expect_success("fit b.npy --columns 2,1,0 -k 2 -o m.npz")
    assert expect_success("info m.npz")["input_options"] == {"columns": ["2", "1", "0"]}
    np.save("selected.npy", B[:, [2, 1, 0]])
    expect_success("transform m.npz b.npy -o expected.npy")
    expect_success("transform m.npz selected.npy -o scores.npy", ["--columns", ""])
    np.testing.assert_allclose(np.load("scores.npy"), np.load("expected.npy"), atol=1e-12)


def test_stored_option_that_cannot_apply_is_an_error():
    write_xlsx("t.xlsx", {"2023": [NAMES, *OTHER.tolist()], "2024": [NAMES, *DATA.tolist()]})
    write_xlsx("new.xlsx", {"2025": [NAMES, *DATA.tolist()]})
    expect_success("fit t.xlsx --key 2024 -o m.npz")
    assert "fitted with" in expect_failure("transform m.npz new.xlsx -o scores.csv")
    expect_success("transform m.npz new.xlsx --key 2025 -o scores.csv")
