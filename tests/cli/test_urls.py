"""Outputs, models and statistics at URLs."""

from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.cli.helpers import EXPECTED, expect_failure, expect_success, run_command, save_shards
from tests.files.servers import connect_s3, s3_bucket, s3_endpoint  # noqa: F401

SECRET = "hunter2"


class PasswordFileSystem(MemoryFileSystem):
    """In memory, at URLs with credentials like those of FTP."""

    protocol = "vault"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2])


@pytest.fixture
def vault_url(tmp_path):
    fsspec.register_implementation("vault", PasswordFileSystem, clobber=True)
    PasswordFileSystem().mkdir(tmp_path.name)
    yield f"vault://user:{SECRET}@{tmp_path.name}"
    PasswordFileSystem().rm(tmp_path.name, recursive=True)


@pytest.mark.xdist_group("s3")
def test_models_and_statistics_are_read_from_where_they_were_written(s3_bucket):  # noqa: F811
    save_shards()
    for index in range(3):
        expect_success(f"accumulate in/part{index}.npy -o {s3_bucket}/statistics/{index}.npz")
    for inputs in ("statistics", "statistics/*.npz"):
        assert expect_success(f"fit {s3_bucket}/{inputs} -k 2 -o {s3_bucket}/m.npz")["n_samples"] == 2000
    for _ in range(2):
        outputs = expect_success(f"transform {s3_bucket}/m.npz in -o {s3_bucket}/out/")["outputs"]
    client = connect_s3()
    assert len(client.find(s3_bucket)) == 7
    scores = np.vstack([np.load(client.open(url)) for url in outputs])
    np.testing.assert_allclose(scores, EXPECTED.compute_scores(2), atol=1e-10)

    presigned_url = client.url(f"{s3_bucket}/m.npz")
    assert expect_success("info", presigned_url)["n_components"] == 2
    summary = expect_success("transform", presigned_url, "in -o scores.npy")
    assert "Signature" not in str(summary) + run_command("transform", presigned_url, "in -o scores.npy")[1]


@pytest.mark.parametrize("output", ["{}/out/", "{}/out.npy", "out.npy --model {}/m.npz"])
@pytest.mark.xdist_group("s3")
def test_mistyped_bucket_is_not_created(s3_bucket, output):  # noqa: F811
    save_shards()
    assert "does not exist" in expect_failure("reduce in -o", output.format(f"{s3_bucket}x"))
    assert not connect_s3().exists(f"{s3_bucket}x")


@pytest.mark.xdist_group("s3")
def test_workers_read_and_write_a_prefix(s3_bucket):  # noqa: F811
    from tests.cluster.clusters import open_loopback_cluster

    save_shards(cuts=[700])
    connect_s3().put("in", f"{s3_bucket}/in", recursive=True)
    with open_loopback_cluster(1) as client:
        expect_success(
            f"reduce {s3_bucket}/in -k 2 -o {s3_bucket}/out/ --scheduler", client.scheduler.address
        )
    store = connect_s3()
    scores = np.vstack([np.load(store.open(path)) for path in store.find(f"{s3_bucket}/out")])
    np.testing.assert_allclose(scores, EXPECTED.compute_scores(2), atol=1e-10)


def test_no_output_holds_a_password(vault_url):
    save_shards()
    expect_success(f"denoise in -o {vault_url}/in/")
    command = f"reduce {vault_url}/in -k 2 -o {vault_url}/out/ --model m.npz --report r.html --checkpoint ck"
    results = [run_command(command), run_command(command, "--json"), run_command(command, "--dry-run")]
    assert [status for status, _, _ in results] == [0, 0, 0] and "vault://***@" in results[0][1]
    assert SECRET not in str(results)
    spellings = [SECRET.encode(encoding) for encoding in ("utf-8", "utf-32-le")]
    for path in filter(Path.is_file, Path().rglob("*")):
        assert not any(spelling in path.read_bytes() for spelling in spellings), path


@pytest.mark.parametrize(
    "command",
    [
        "reduce {}/none.npy -o out.npy",
        "reduce in -o {}/out.xyz",
        "reduce in -o out.npy --model {}/m.csv",
        "reduce in -o out.npy --checkpoint {}/ck",
        "reduce in -o out.npy --format {}",
        "transform {}/none.npz in -o out.npy",
        "fit {}/none.npz -o m.npz",
        "{}",
    ],
)
def test_no_error_holds_a_password(vault_url, command):
    save_shards()
    message = expect_failure(command.format(vault_url))
    assert "vault://***@" in message and SECRET not in message


@pytest.mark.parametrize(
    "command", ["reduce in -o {}/out/", "reduce in -o {}/out.npy", "fit in -o {}/m.npz", "info {}/m.npz"]
)
def test_error_of_a_file_system_names_the_url(vault_url, monkeypatch, command):
    def reject_login(*_, **__):
        raise RuntimeError(f"login with {SECRET} failed")

    save_shards()
    with monkeypatch.context() as patch:
        for method in ("ls", "info", "_open"):
            patch.setattr(PasswordFileSystem, method, reject_login)
        message = expect_failure(command.format(vault_url))
    assert "vault://***@" in message and "login with *** failed" in message
