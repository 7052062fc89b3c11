"""The script that a user would write instead of `gpupca reduce`: load everything, fit, save.

    python -m bench.script pyarrow|pandas|cupy reduce|loadings none|scale|missing|l2 K OUTPUT INPUT...

It is timed as a whole process, so it imports only what it uses.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np


def read_files(library: str, paths: tuple[str, ...]) -> tuple[Any, Any]:
    """Return the values, and the ids if the format has any."""
    if paths[0].endswith(".npy"):
        return np.concatenate([np.load(path) for path in paths]), None
    if library == "pandas":
        import pandas

        frame = pandas.read_csv(paths[0], index_col="id")
        return frame.to_numpy(), frame.index
    if paths[0].endswith(".csv"):
        import pyarrow.csv

        table = pyarrow.csv.read_csv(paths[0])
        return np.array([column.to_numpy() for column in table.columns[1:]]).T, table["id"]
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(list(paths))
    return table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), -1), table["id"]


def write_scores(library: str, path: str, scores: np.ndarray, ids: Any, *, as_vectors: bool) -> None:
    names = [f"PC{index + 1}" for index in range(scores.shape[1])]
    if ids is None:
        np.save(path, scores)
    elif library == "pandas":
        import pandas

        pandas.DataFrame(scores, ids, names).to_csv(path)
    else:
        import pyarrow.csv
        import pyarrow.parquet

        if as_vectors:
            names, columns = ["vector"], [pyarrow.FixedSizeListArray.from_arrays(scores.ravel(), len(names))]
        else:
            columns = list(np.ascontiguousarray(scores.T))
        table = pyarrow.table([ids, *columns], ["id", *names])
        (pyarrow.csv.write_csv if path.endswith(".csv") else pyarrow.parquet.write_table)(table, path)


def preprocess_rows(X: Any, option: str | None) -> Any:
    """Do what a scikit-learn user does for `option`."""
    if option == "missing":
        from sklearn.impute import SimpleImputer

        return SimpleImputer().fit_transform(X)
    if option not in ("scale", "l2", "lognorm"):
        return X
    from sklearn.preprocessing import StandardScaler, normalize

    if option == "scale":
        return StandardScaler().fit_transform(X)
    return normalize(X) if option == "l2" else np.log1p(1e4 * normalize(X, "l1"))


def main(library: str, task: str, option: str, k: str, output: str, *paths: str) -> None:
    X, ids = read_files(library, paths)
    if library == "cupy":
        import cupy

        from bench.peers import CumlReplica

        scores = CumlReplica(int(k)).fit_transform(cupy.asarray(X)).get()
    else:
        from sklearn.decomposition import PCA

        pca = PCA(int(k))
        scores = pca.fit_transform(preprocess_rows(X, option))
    if option == "l2":
        scores = preprocess_rows(scores, "l2").astype(np.float16)
        np.savez(
            Path(output).with_suffix(".npz"),
            components=pca.components_,
            explained_variance=pca.explained_variance_,
        )
    if task == "loadings":
        np.savetxt(Path(output).with_stem("loadings"), pca.components_.T, delimiter=",")
    write_scores(library, output, scores, ids, as_vectors=option == "l2")


if __name__ == "__main__":
    main(*sys.argv[1:])
