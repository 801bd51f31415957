import _thread
import gc
import operator
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest

import hal
from hal.codegen.expressions import Opcode
from hal_gpu import OutOfMemoryError
from hal_gpu.compiler import renderer
from hal_gpu.runtime import native
from hal_gpu.runtime.gpu import Gpu
from hal_gpu.runtime.native import Mapping
from tests.fakes import CHAIN, compute_chain, parse_model

X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
DESC = hal.TensorDesc(dtype="float32", shape=X.shape)
TWO_KERNELS = """g (float[3, 4] x) => (float[3, 4] y) {
    [softmax] s = Softmax(x)  [max] m = ReduceMax(x)  [sub] d = Sub(s, m)  [root] y = Sqrt(d)
}"""


@pytest.mark.parametrize("dtype", ["float32", "float16", "bool", "int8", "uint16", "int64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_tensors_start_at_zero_and_keep_what_is_written(gpu, rng, dtype, shape):
    array = np.asarray(rng.integers(-100, 100, shape)).astype(dtype)
    with gpu.create_tensor(hal.TensorDesc(dtype=dtype, shape=shape)) as tensor:
        assert not tensor.numpy().any()
        tensor.write(array)
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_tensors_stay_on_the_device_between_runs_and_models(gpu, compile_on_gpu, monkeypatch):
    first, second, third = (gpu.create_tensor(DESC) for _ in range(3))
    calls = [
        compile_on_gpu(parse_model(CHAIN)).bind(*pair)
        for pair in ((first, second), (second, third))
    ]
    first.write(X)
    with monkeypatch.context() as patch:
        patch.setattr(Gpu, "write", None)
        patch.setattr(type(first), "download", None)
        for call in calls * 2:
            call()
    np.testing.assert_allclose(third.numpy(), compute_chain(compute_chain(X)), rtol=1e-6)


def test_a_run_submits_once_and_allocates_nothing(gpu, compile_on_gpu, monkeypatch):
    compiled, submits, submit = compile_on_gpu(parse_model(TWO_KERNELS)), [], Gpu.submit
    compiled.run(X)
    monkeypatch.setattr(Gpu, "submit", lambda *args: submits.append(submit(*args)))
    for name in ("create_buffer", "create_bind_group", "create_compute_pipeline"):
        monkeypatch.setattr(gpu.open().device, name, None)
    compiled.run(X)
    assert len(submits) == 1


def test_models_run_from_many_threads(compile_on_gpu):
    models = [compile_on_gpu(parse_model(CHAIN)) for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: models[n % 3].run(X - n / 50)["y"], range(120)))
    np.testing.assert_allclose(results, [compute_chain(X - n / 50) for n in range(120)], rtol=1e-6)


def test_a_closed_tensor_is_an_error_and_not_an_abort(gpu, compile_on_gpu):
    tensor, compiled = gpu.create_tensor(DESC), compile_on_gpu(parse_model(CHAIN))
    call = compiled.bind(tensor, np.empty_like(X))
    tensor.close()
    gc.collect()
    with pytest.raises(hal.InputError, match="closed"):
        call()


def test_a_run_works_after_one_was_interrupted_with_its_results_mapped(compile_on_gpu, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    compiled = compile_on_gpu(parse_model(CHAIN))
    compiled.run(X)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Mapping, "close", interrupt)
        compiled.run(X)
    np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)


def test_sigint_during_the_wait_for_results_raises_keyboard_interrupt(compile_on_gpu, monkeypatch):
    library, poll_count = native.lib, count()

    class InterruptedLibrary:
        def __getattr__(self, name):
            return getattr(library, name)

        def wgpuDevicePoll(self, *arguments):
            assert next(poll_count) == 0, "the mapping's callback swallowed the interrupt"
            # No bytecode runs between the two calls, so the signal is pending during the poll.
            calls = [_thread.interrupt_main, partial(library.wgpuDevicePoll, *arguments)]
            list(map(operator.call, calls))

    compiled = compile_on_gpu(parse_model(CHAIN))
    compiled.run(X)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(native, "lib", InterruptedLibrary())
            compiled.run(X)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)


def test_an_index_out_of_range_raises_and_the_next_run_is_clean(compile_on_gpu):
    compiled = compile_on_gpu(
        parse_model("g (int32[1] i) => (float[1, 4] y) { [pick] y = Gather(t, i) }", t=X)
    )
    with pytest.raises(hal.InputError, match=r"'pick'.* -3\.\.2"):
        compiled.run(np.int32([3]))
    np.testing.assert_array_equal(compiled.run(np.int32([-3]))["y"], X[:1])


def test_a_lost_device_is_a_typed_error_and_the_next_model_gets_a_new_one(
    gpu, compile_on_gpu, get_executor
):
    model, tensor = parse_model(CHAIN.replace("[N,", "[3,")), gpu.create_tensor(DESC)
    executor = get_executor(compile_on_gpu(model), X)
    gpu.open().device.destroy()
    for call in (lambda: executor.run([X]), tensor.numpy, lambda: tensor.write(X)):
        with pytest.raises(hal.DeviceLostError, match="was lost"):
            call()
    compiled = compile_on_gpu(model)
    np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
    with pytest.raises(hal.DeviceLostError):
        get_executor(compiled, X).run([tensor])


def test_out_of_memory_is_a_typed_error(gpu):
    resource, psutil = map(pytest.importorskip, ("resource", "psutil"))
    if not (gpu.device.simulated and "Mesa 22" in gpu.device.version):
        pytest.skip("only this lavapipe reports a limit on the address space as lack of memory")
    gpu.open()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, before[1]))
    try:
        with pytest.raises(OutOfMemoryError, match="out of memory"):
            gpu.create_tensor(hal.TensorDesc(dtype="float32", shape=(2**28,)))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert not gpu.create_tensor(DESC).numpy().any()


def test_a_shader_error_shows_the_line_and_the_node(compile_on_gpu, monkeypatch):
    monkeypatch.setitem(renderer._FUNCTIONS, Opcode.MAX, "true + max")
    with pytest.raises(hal.BackendError) as raised:
        compile_on_gpu(parse_model(CHAIN)).run(X)
    heading, *lines = str(raised.value).splitlines()
    assert "the shader for relu, neg" in heading
    assert [line.startswith(">") and "true +" in line for line in lines[:9]].index(True) == 4


def test_debug_dumps_the_shaders_and_names_the_kernel_that_makes_nan(compile_on_gpu, tmp_path):
    compiled = compile_on_gpu(parse_model(TWO_KERNELS), debug=True, dump=tmp_path)
    assert np.isfinite(compiled.run(X - 9)["y"]).all()
    with pytest.raises(hal.BackendError, match=r"kernel 2 \(map, for sub, root\) made 12 NaN"):
        compiled.run(X)
    assert "sqrt" in (tmp_path / "0002_sub.wgsl").read_text()


def test_debug_can_be_asked_for_in_one_run(compile_on_gpu, tmp_path):
    compiled = compile_on_gpu(parse_model(TWO_KERNELS))
    assert np.isnan(compiled.run(X)["y"]).all()
    with pytest.raises(hal.BackendError, match="NaN"):
        compiled.run(X, hints={"gpu": {"debug": True, "dump": tmp_path}})


def test_profile_has_each_kernels_time(gpu, compile_on_gpu):
    if "timestamp-query" not in gpu.target.features:
        pytest.skip("the adapter has no timestamps")
    nodes = compile_on_gpu(parse_model(TWO_KERNELS)).profile(X).partitions[0].nodes
    assert [(node.name, node.type) for node in nodes] == [
        ("softmax", "normalise"),
        ("max", "reduce"),
        ("sub", "map"),
    ]
    assert nodes[0].start < nodes[1].start < nodes[2].start and nodes[2].seconds > 0
