"""Support queries on a mock provider whose sessions fail on demand."""

import multiprocessing
import os
import threading
from types import SimpleNamespace

import onnx
import pytest

import hal
from hal.plugin import Device, Graph, Options
from hal_providers import messages, target
from hal_providers.backend import ProviderBackend, ProviderHints
from hal_providers.catalog import get_provider
from tests.fakes import CHAIN, parse_model

EP_NAME = "TensorrtExecutionProvider"
RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"


class MockRuntime:
    """Assigns every node to the provider, after raising the queued `errors`."""

    def __init__(self):
        self.errors = []
        self.unsupported_type = None
        self.session_count = 0

    def open_session(self, data, settings, providers):
        self.session_count += 1
        if self.errors:
            raise self.errors.pop()
        nodes = onnx.ModelProto.FromString(data).graph.node
        if any(node.op_type == self.unsupported_type for node in nodes):
            raise RuntimeError("no kernel")
        subgraph = SimpleNamespace(ep_name=EP_NAME, get_nodes=lambda: nodes)
        return SimpleNamespace(
            get_providers=lambda: [EP_NAME], get_provider_graph_assignment_info=lambda: [subgraph]
        )


@pytest.fixture
def runtime(monkeypatch):
    mock = MockRuntime()
    monkeypatch.setattr(target, "open_session", mock.open_session)
    monkeypatch.setattr(target.Target, "_preload_libraries", lambda self: None)
    return mock


def create_backend():
    device = Device(name="mock", type="gpu")
    return ProviderBackend(target.Target(EP_NAME, get_provider(EP_NAME), device))


@pytest.fixture
def backend(runtime):
    backend = create_backend()
    assert backend.status == "available"
    return backend


def query_support(backend, text=CHAIN):
    return list(backend.supported(Graph(hal.load(parse_model(text)).ir)))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA failure 2: out of memory ; GPU=0"),
        RuntimeError("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("Failed to allocate memory for requested buffer of size 1048576"),
        RuntimeError("vkAllocateMemory failed with VK_ERROR_OUT_OF_DEVICE_MEMORY"),
        RuntimeError("Exception during initialization: std::bad_alloc"),
        RuntimeError("tid(5a68) 887A0005 The GPU device instance has been suspended"),
        MemoryError(),
    ],
)
def test_transient_error_is_raised_and_not_cached(runtime, backend, error):
    runtime.errors = [error]
    with pytest.raises(hal.BackendError, match="cannot open a session now"):
        query_support(backend)
    assert query_support(backend) == [None] * 4


def test_unknown_error_that_does_not_repeat_is_not_a_decline(runtime, backend):
    runtime.errors = [RuntimeError("status 999")]
    assert query_support(backend, RELU) == [None]


def test_unknown_error_in_every_session_is_not_a_decline(runtime, backend):
    runtime.errors = [RuntimeError("status 999")] * 99
    with pytest.raises(hal.BackendError, match="status 999"):
        query_support(backend)


def test_error_on_one_operator_is_a_decline(runtime, backend):
    runtime.unsupported_type = "Neg"
    assert query_support(backend) == [None, f"{EP_NAME} fails on it: no kernel", None, None]


def test_provider_that_started_without_memory_recovers(runtime):
    backend = create_backend()
    runtime.errors = [RuntimeError("CUDA failure 2: out of memory")]
    with pytest.raises(hal.BackendError, match=r"offline: .*out of memory"):
        query_support(backend)
    assert backend.status == "available"


def test_out_of_memory_is_not_reported_as_invalid_hints(runtime, backend):
    runtime.errors = [RuntimeError("CUDA failure 2: out of memory")]
    with pytest.raises(hal.BackendError, match="out of memory"):
        backend.configured(Options(), ProviderHints(trt_max_workspace_size=1))


def test_repeated_query_opens_no_session(runtime, backend):
    def count_sessions(text=CHAIN, **hints):
        runtime.session_count = 0
        query_support(backend.configured(Options(), ProviderHints(**hints)), text)
        return runtime.session_count

    assert [count_sessions(), count_sessions(), count_sessions(RELU)] == [1, 0, 1]
    assert [count_sessions(trt_min_subgraph_size=2) for _ in range(2)] == [2, 0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_during_a_redirection_gets_stderr_and_the_lock():
    entered, forked, stderr_inode = threading.Event(), threading.Event(), os.fstat(2).st_ino

    def hold_redirection():
        with messages.capture_stderr():
            entered.set()
            forked.wait()

    def check_child():
        assert os.fstat(2).st_ino == stderr_inode
        with messages.capture_stderr():
            pass

    thread = threading.Thread(target=hold_redirection)
    thread.start()
    entered.wait()
    process = multiprocessing.get_context("fork").Process(target=check_child, daemon=True)
    process.start()
    forked.set()
    thread.join()
    process.join(60)
    assert process.exitcode == 0
