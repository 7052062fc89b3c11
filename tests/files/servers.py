"""Servers on the loopback interface, for tests of URLs. Import a fixture into a test module or conftest."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import uuid

import pytest

_HOST = "127.0.0.1"
_ACCESS_KEY, _SECRET_KEY = "test-access-key", "test-secret-key"
_START_TIMEOUT = 90  # seconds


def _find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_HOST, 0))).getsockname()[1] for _ in range(count)]


def _wait_until_listening(port, process, log_path):
    deadline = time.monotonic() + _START_TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((_HOST, port), 1):
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log_path.read_text()[-2000:]}")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """The URL of an S3-compatible server, which runs until the tests end."""
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed command is not on PATH; conda-forge has it as seaweedfs")
    directory = tmp_path_factory.mktemp("seaweedfs")
    credentials = [{"accessKey": _ACCESS_KEY, "secretKey": _SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{server}.port{end}" for server in ("master", "volume", "filer", "s3") for end in ("", ".grpc")]
    ports = dict(zip(names, _find_free_ports(len(names)), strict=True))
    command = [
        *("weed", "server", "-s3", f"-dir={directory}", f"-s3.config={directory / 's3.json'}"),
        *(f"-ip={_HOST}", f"-ip.bind={_HOST}", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=1000"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    log_path = directory / "server.log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_until_listening(ports["s3.port"], process, log_path)
            yield f"http://{_HOST}:{ports['s3.port']}"
        finally:
            process.kill()


@pytest.fixture
def s3_bucket(s3_endpoint, monkeypatch):
    """`s3://NAME` of a new bucket. This process and its children reach only the test server."""
    import s3fs

    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_S3")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    bucket = f"test-{uuid.uuid4().hex}"
    connect_s3().mkdir(bucket)
    yield f"s3://{bucket}"
    s3fs.S3FileSystem.clear_instance_cache()


def connect_s3():
    """A client that shares no cache with gpupca's, as another program would. It requires `s3_bucket`."""
    import s3fs

    return s3fs.S3FileSystem(
        endpoint_url=os.environ["AWS_ENDPOINT_URL"],
        key=_ACCESS_KEY,
        secret=_SECRET_KEY,
        config_kwargs={"signature_version": "s3v4"},
        skip_instance_cache=True,
        use_listings_cache=False,
    )
