"""Choosing a device, and saying what is wrong where there is none."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca import doctor
from gpupca.backends import CPU, get_array_backend, select_backend
from gpupca.backends.cuda import blas, tuning
from gpupca.errors import DeviceError, InputError
from tests.devices import copy_to_gpu
from tests.reference import assert_matches, make_decaying

HUGE = {"budget": 1 << 30, "nbytes": 1e11, "flops": 1e16}


def test_small_host_jobs_never_import_cupy():
    script = """if True:
        import sys, gpupca, numpy, scipy.sparse
        X = numpy.random.default_rng(0).random((1000, 10))
        for data in (X, scipy.sparse.csr_array(X), X.tolist()):
            assert gpupca.fit_transform(data, 2)[0].plan.device == "cpu"
        assert "cupy" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_auto_weighs_the_start_up(machine):
    medium = {"budget": 1 << 30, "nbytes": 1e7, "flops": 1e11}
    assert select_backend("auto", **medium)[0].name == "cpu"
    assert select_backend("auto", **HUGE)[0].name == "cuda"
    assert select_backend("auto", **medium | {"flops": 1.4e11})[0].name == "cuda"
    assert select_backend("auto", budget=1 << 30, nbytes=8e4, flops=1e5)[0].name == "cpu"


def test_the_request(machine, monkeypatch):
    import cupy

    with cupy.cuda.Device(1):
        assert select_backend("cuda", budget=1)[0].name == "cuda:1"
    monkeypatch.setenv("GPUPCA_DEVICE", "cuda:1")
    assert select_backend(None, budget=1)[0].name == "cuda:1"
    assert select_backend("cpu", **HUGE)[0].name == "cpu"
    with pytest.raises(DeviceError, match="no GPU 2: CUDA sees 2"):
        select_backend("cuda:2", budget=1)
    for wrong in ("gpu", "cuda:", "cuda:-1", 1):
        with pytest.raises(InputError, match="is not known"):
            select_backend(wrong, budget=1)


def _make_raiser(error):
    def fail(*args):
        raise error

    return fail


@pytest.fixture(params=["cupy", "driver", "fork", "cusolver", "memory"])
def expected_error(request, machine, monkeypatch):
    """Breaks one thing, and gives the words that the message must have."""
    import cupy

    runtime = cupy.cuda.runtime
    if request.param == "cupy":
        monkeypatch.setitem(sys.modules, "cupy", None)
        return r"CuPy cannot be imported.*\[cuda13\]"
    if request.param == "cusolver":
        monkeypatch.setattr(cupy.linalg, "eigh", _make_raiser(ImportError("libcusolver.so.12: no such file")))
        return r"libcusolver.*\[cuda13\]"
    if request.param == "memory":
        machine.pools[0].limit = 1
        return "is full"
    status, words = (35, "install an NVIDIA driver") if request.param == "driver" else (3, '"spawn"')
    monkeypatch.setattr(runtime, "getDeviceCount", _make_raiser(runtime.CUDARuntimeError(status)))
    return words


def test_auto_falls_back_with_a_reason_and_cuda_refuses(expected_error):
    with pytest.raises(DeviceError, match=expected_error) as refusal:
        select_backend("cuda", budget=1)
    backend, reason = select_backend("auto", **HUGE)
    assert backend.name == "cpu" and reason + "." == str(refusal.value)


def test_require_gpu_fails_without_one():
    command = [sys.executable, "-m", "pytest", "--require-gpu", __file__]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "--require-gpu: CuPy" in done.stderr


class Tensor:
    """Shares a device array through DLPack alone, as torch does."""

    def __init__(self, array):
        self.__dlpack__, self._array = array.__dlpack__, array

    def __dlpack__(self): ...

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_backend_of(gpu):
    X = make_decaying(50, 4)
    for data in (X, X.tolist(), scipy.sparse.csr_array(X), scipy.sparse.dok_array(X), Tensor(X), None):
        assert get_array_backend(data) is CPU
    for data in (copy_to_gpu(X), copy_to_gpu(scipy.sparse.coo_array(X)), Tensor(copy_to_gpu(X))):
        model = gpupca.fit(data)
        assert get_array_backend(data).name == model.plan.device == "cuda"
        assert_matches(model, X)


def test_torch_tensors(gpu, request):
    if "hardware" not in request.node.name:
        pytest.skip("needs a real GPU")
    torch = pytest.importorskip("torch")
    X = make_decaying(500, 8, np.float32)
    model, scores = gpupca.fit_transform(torch.from_numpy(X).cuda(), 3)
    assert_matches(model, X)
    assert scores.is_cuda and scores.shape == (500, 3)


def test_doctor_on_a_working_gpu(gpu):
    report = json.loads(json.dumps(doctor.diagnose_installation()))
    assert report["ok"] and {check["device"] for check in report["checks"]} >= {"cpu", "cuda:0"}
    text = doctor.format_diagnosis(report)
    assert "narrow ok" in text and "FAILED" not in text and text.endswith("All checks passed.")


def test_doctor_names_what_is_missing(expected_error, request):
    report = doctor.diagnose_installation()
    assert report["ok"] == (not report["cuda"]["devices"])  # a machine without a GPU is in order
    with pytest.raises(DeviceError) as refusal:
        select_backend("cuda:0", budget=1)
    assert str(refusal.value) in doctor.format_diagnosis(report)


@pytest.mark.filterwarnings("ignore:The .* strategy failed")
def test_doctor_fails_on_wrong_arithmetic(machine, monkeypatch):
    monkeypatch.setattr(tuning, "NARROW_UP_TO", 0)
    monkeypatch.setattr(tuning, "SPLIT_UP_TO", 0)
    monkeypatch.setattr(blas, "compute_lower_product", lambda cuda_device, block, out: out.fill(1))
    report = doctor.diagnose_installation()
    assert not report["ok"] and "FAILED: 5000 x 12 float64 on cuda:0" in doctor.format_diagnosis(report)
