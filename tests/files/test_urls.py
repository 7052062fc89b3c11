"""Inputs on HTTP servers and object stores, and the credentials in their URLs."""

import base64
import functools
import gc
import http.server
import os
import pickle
import threading
import traceback

import numpy as np
import pytest

import gpupca
from gpupca.errors import InputError
from gpupca.sources.files import open_files
from gpupca.util.urls import redact_secrets
from tests.files.helpers import X, read_matrix, write_format
from tests.files.servers import connect_s3, s3_bucket, s3_endpoint  # noqa: F401

SECRET = "hunter2secret"
uses_s3 = pytest.mark.xdist_group("s3")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://h/a.npy?X-Amz-Signature=ab%2Fc&x=1", "https://h/a.npy?***"),
        ("Cannot read ftp://me:pw@h/a.npy; retry", "Cannot read ftp://***@h/a.npy; retry"),
        ("403, url='https://h/a?sig=x'.", "403, url='https://h/a?***'."),
        ("s3://KEY:ab/c+d@bucket/a@b.npy", "s3://***@bucket/a@b.npy"),
        ("sftp://me:p@s?s@h:22/a.npy", "sftp://***@h:22/a.npy"),
        ("sftp://me@corp.example:pw@h/a.npy", "sftp://***@h/a.npy"),
        ("https://token@h/a.npy?a=b and https://h/b?c=d", "https://***@h/a.npy?*** and https://h/b?***"),
        ("simplecache::https://me:pw@h/a.npy", "simplecache::https://***@h/a.npy"),
        ("https://h/a.npy?bare-token", "https://h/a.npy?***"),
        ("https://h/a.npy?next=https://h/b&sig=x", "https://h/a.npy?***"),
        ("http://h:8080/a@b/c.npy", None),
        ("hf://datasets/me/data@main/part-?.parquet", None),
        ("s3://bucket/part-?/lang=en/a.parquet", None),
        ("/data/me:pw@h/a?b=c.npy", None),
    ],
)
def test_redaction(text, expected):
    assert redact_secrets(text) == redact_secrets(redact_secrets(text)) == (expected or text)


def test_a_secret_is_redacted_outside_its_url():
    assert (
        redact_secrets('Invalid bucket "KEY:abc"', "s3://KEY:abc/def@b/a.npy") == 'Invalid bucket "KEY:***"'
    )


class Handler(http.server.SimpleHTTPRequestHandler):
    """Ignores Range headers, and refuses a wrong signature or password."""

    def send_head(self):
        authorized = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        if "expired" in self.path or self.headers.get("Authorization", authorized) != authorized:
            return self.send_error(403)
        return super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def http_host(tmp_path):
    pytest.importorskip("aiohttp")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    ) as server:
        server.handle_error = lambda *arguments: None  # the client closes responses that it does not need
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["c.npy", "list.parquet", "plain.h5", "a.csv", "a.safetensors"])
def test_http_without_ranges(tmp_path, http_host, name):
    write_format(tmp_path, name)
    source = open_files(f"http://me:{SECRET}@{http_host}/{name}")
    np.testing.assert_array_equal(read_matrix(source, 2000), X)
    np.testing.assert_array_equal(read_matrix(pickle.loads(pickle.dumps(source))), X)
    assert source.shards[0].path == f"http://***@{http_host}/{name}"
    download = source.shards[0].file.fetch_local_path()
    del source
    gc.collect()
    assert not os.path.exists(download)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://{host}/c.npy?expired=1&signature={secret}", "403.*credentials"),
        ("http://me:wrong-{secret}@{host}/c.npy", "403.*credentials"),
        ("http://me:{secret}@{host}/absent.npy?signature={secret}", "404"),
        ("http://me:{secret}@{host}/corrupt.parquet?signature={secret}", "truncated"),
        ("http://{host}/a.unknown?signature={secret}", "Cannot tell the format"),
        ("unknown://me:{secret}@{host}/c.npy", "Protocol not known"),
    ],
)
def test_errors_give_the_cause_and_no_secret(tmp_path, http_host, url, message):
    write_format(tmp_path, "c.npy")
    for name in ("corrupt.parquet", "a.unknown"):
        (tmp_path / name).write_bytes(b"not data" * 10)
    with pytest.raises(InputError, match=message) as caught:
        gpupca.fit(url.format(host=http_host, secret=SECRET))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@uses_s3
@pytest.mark.parametrize("name", ["c.npy", "groups.parquet", "csr.h5ad", "a.zarr", "counts", "a.tsv.gz"])
def test_object_store(tmp_path, s3_bucket, name):  # noqa: F811
    connect_s3().put(str(write_format(tmp_path, name)), f"{s3_bucket}/in/{name}", recursive=True)
    for url in (f"{s3_bucket}/in/{name}", f"{s3_bucket}/in/", f"{s3_bucket}/in/*"):
        np.testing.assert_array_equal(read_matrix(open_files(url)), X)


@uses_s3
def test_presigned_url(tmp_path, s3_bucket):  # noqa: F811
    store = connect_s3()
    store.put(str(write_format(tmp_path, "groups.parquet")), f"{s3_bucket}/a b.parquet")
    url = store.sign(f"{s3_bucket}/a b.parquet")
    np.testing.assert_array_equal(read_matrix(open_files(url)), X)
    with pytest.raises(InputError, match="403") as caught:
        open_files(url + "0")
    assert "Signature" not in "".join(traceback.format_exception(caught.value))


@uses_s3
def test_each_fit_lists_the_prefix_and_a_replaced_object_is_an_error(tmp_path, s3_bucket):  # noqa: F811
    store, path = connect_s3(), str(write_format(tmp_path, "c.npy"))
    store.put(path, f"{s3_bucket}/in/0.npy")
    assert gpupca.fit(f"{s3_bucket}/in").n_samples == 300
    store.put(path, f"{s3_bucket}/in/1.npy")
    source = open_files(f"{s3_bucket}/in")
    assert gpupca.fit(source).n_samples == 600
    store.put(str(write_format(tmp_path, "c.npy", X + 1)), f"{s3_bucket}/in/1.npy")
    with pytest.raises(InputError, match=r"1\.npy changed while in use"):
        gpupca.fit(source)


@uses_s3
def test_a_listing_with_finer_times_than_head_is_not_a_change(tmp_path, s3_bucket, monkeypatch):  # noqa: F811
    import s3fs

    connect_s3().put(str(write_format(tmp_path, "c.npy")), f"{s3_bucket}/in/0.npy")
    iterate_directory = s3fs.S3FileSystem._iterdir

    async def add_milliseconds(*arguments, **keywords):  # as MinIO does
        async for entry in iterate_directory(*arguments, **keywords):
            if "LastModified" in entry:
                entry["LastModified"] = entry["LastModified"].replace(microsecond=123_000)
            yield entry

    monkeypatch.setattr(s3fs.S3FileSystem, "_iterdir", add_milliseconds)
    source = open_files(f"{s3_bucket}/in")
    assert ".123000" in source.shards[0].initial_fingerprint[2]
    s3fs.S3FileSystem.clear_instance_cache()  # a worker has not listed the prefix
    np.testing.assert_array_equal(read_matrix(pickle.loads(pickle.dumps(source))), X)


@uses_s3
def test_a_wrong_key_is_reported_as_such(s3_bucket, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="credentials"):
        open_files(f"{s3_bucket}/a.npy")
