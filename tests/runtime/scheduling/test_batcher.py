import concurrent.futures
import sys

import ml_dtypes
import numpy as np
import pytest

import hal
from tests import real_models
from tests.fakes import parse_model
from tests.runtime.flaky_plugin import create_rows
from tests.runtime.gated_plugin import NEG_MODEL, GatedPlugin

AXES = {"zero": np.array([0])}


@pytest.fixture
def gate(register):
    return register(GatedPlugin())


def run_backlog(gate, compiled, inputs, **settings):
    """Submit `inputs` while the device is occupied. Return the futures and each run's row count."""
    gate.occupy_device(compiled, inputs[0])
    futures = [compiled.submit(x, **settings) for x in inputs]
    gate.release()
    concurrent.futures.wait(futures)
    return futures, [len(x) for x in gate.recorded_inputs]


def test_waiting_requests_are_batched_and_each_gets_its_own_rows(gate):
    with hal.compile(NEG_MODEL, backends=["gate"], max_batch=4) as compiled:
        inputs = [create_rows(i, rows) for i, rows in enumerate([1, 2, 1, 1, 5, 2, 1, 1, 2, 0, 0])]
        futures, batch_sizes = run_backlog(gate, compiled, inputs)
    assert batch_sizes == [4, 4, 5, 1, 2, 0, 0]
    for x, future in zip(inputs, futures, strict=True):
        np.testing.assert_array_equal(future.result()["y"], -x)
        assert future.result()["y"].base is None


def test_every_waiter_is_woken_despite_timeouts_and_cancellations(gate):
    def wait_for_result(index):
        if index % 4 == 0:
            with pytest.raises(TimeoutError):
                futures[index].result(0.01)
            return None
        return futures[index].result()["y"][0, 0]

    with hal.compile(NEG_MODEL, backends=["gate"], max_batch=8) as compiled:
        gate.occupy_device(compiled, create_rows(0))
        futures = [compiled.submit(create_rows(i)) for i in range(12)]
        futures[1].add_done_callback(lambda _: sys.exit())
        with concurrent.futures.ThreadPoolExecutor(24) as pool:
            results = [pool.submit(wait_for_result, index % 12) for index in range(24)]
            concurrent.futures.wait(results[::4])
            futures[2].cancel()
            gate.release()
    assert isinstance(results[2].exception(), concurrent.futures.CancelledError)
    for index, result in enumerate(results):
        if index % 12 != 2:
            assert result.result() == (-(index % 12) if index % 4 else None)


@pytest.mark.parametrize(
    ("kind", "x"),
    [("bfloat16", np.ones(3, ml_dtypes.bfloat16)), ("string", np.array(["a"], object))],
)
def test_submit_copies_inputs_of_any_dtype(gate, kind, x):
    proto = parse_model(f"f ({kind}[N] x) => ({kind}[N] y) {{ y = Concat<axis=0>(x) }}")
    with hal.compile(proto, backends=["gate"]) as compiled:
        gate.occupy_device(compiled, x)
        future = compiled.submit(buffer := x.copy())
        buffer[0] = 5
        gate.release()
    assert future.result()["y"].tolist() == x.tolist()


def test_a_single_request_starts_immediately(gate):
    with hal.compile(NEG_MODEL, backends=["gate"], max_batch=64) as compiled:
        assert gate.occupy_device(compiled, create_rows(1)).running()
        gate.release()


def test_the_range_of_the_first_axis_caps_a_batch(gate):
    with hal.compile(
        NEG_MODEL, backends=["gate"], max_batch=8, shapes={"x": ((1, 3), 4)}
    ) as compiled:
        assert run_backlog(gate, compiled, [create_rows(1)] * 7)[1] == [3, 3, 1]


def test_a_backend_with_static_shapes_gets_powers_of_two(register):
    gate = register(GatedPlugin(dynamic_shapes=False))
    with hal.compile(NEG_MODEL, backends=["gate"], max_batch=16) as compiled:
        assert run_backlog(gate, compiled, [create_rows(1)] * 13)[1] == [8, 4, 1]


def test_one_bad_request_fails_alone(gate):
    table = np.arange(10, 20, dtype=np.float32)
    proto = parse_model("f (int64[N] i) => (float[N] y) { y = Gather(table, i) }", table=table)
    with hal.compile(proto, backends=["gate"], max_batch=8) as compiled:
        futures, batch_sizes = run_backlog(gate, compiled, [[1], [2], [99], [3]])
    assert batch_sizes == [4, 1, 1, 1, 1]
    assert isinstance(futures.pop(2).exception(), hal.BackendError)
    assert [future.result()["y"][0] for future in futures] == [11, 12, 13]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }", "batch size is fixed at 1"),
        ("(float[N] x, float s) => (float[N] y) { y = Mul(x, s) }", "'s' .* no batch axis"),
        ("(float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis=0>(x) }", "not independent"),
        ("(float[N, 3] x) => (float[3, N] y) { y = Transpose(x) }", "not the batch axis"),
        ("(float[N, 4] x) => (float[1, 4] y) { y = ReduceSum(x, zero) }", "along the batch axis"),
        (
            "(float[N, 4] x) => (float[N, 4] y) { m = ReduceMax(x)  y = Sub(x, m) }",
            "not independent",
        ),
        (
            "(int64[N] x) => (int64[N] y) { m = ReduceMax(x, zero)  y = Add(x, m) }",
            "not independent",
        ),
        (
            "(float[N] x) => (float[N] y) { n = Size(x)  f = Cast<to=1>(n)  y = Div(x, f) }",
            "not independent",
        ),
        (
            """(float[N, 64] x) => (float[N, 64] y) {
                q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z) }""",
            "not independent",
        ),
        (
            """(float[N, 4] x) => (float[1, 4] y) {
                one = Constant<value_ints=[1, 4]>()  y = Reshape(x, one) }""",
            "reshapes the batch axis",
        ),
    ],
)
def test_a_model_that_cannot_be_batched_is_refused(text, message):
    with pytest.raises(hal.OptionError, match=f"max_batch .*{message}"):
        hal.compile(parse_model(f"f {text}", **AXES), backends=["cpu"], max_batch=8)


def test_a_row_dependence_that_only_rare_values_trigger_is_refused(tmp_path, monkeypatch):
    """Whisper clamps its features to within 8 of the maximum of the whole batch."""
    text = """f (float[N, 4] x) => (float[N, 4] y) {
        [batch_max] m = ReduceMax<keepdims=0>(x)  floor = Sub(m, range)  y = Max(x, floor) }"""
    (tmp_path / "m.onnx").write_bytes(parse_model(text, range=np.float32(80)).SerializeToString())
    for _ in range(2):
        with pytest.raises(hal.OptionError, match=r"'batch_max' .* along the batch axis"):
            hal.compile(tmp_path / "m.onnx", backends=["cpu"], max_batch=8)
        monkeypatch.setattr(hal.Model, "read_graph", None)  # a warm start reads no graph


def test_sizes_and_types_taken_from_an_input_mix_no_rows():
    text = """f (float[N, K] x) => (float[N, K] y) {
        k = Shape<start=1>(x)  scale = CastLike(k, x)  y = Div(x, scale) }"""
    with hal.compile(parse_model(text), backends=["cpu"], max_batch=8) as compiled:
        np.testing.assert_array_equal(compiled.submit(create_rows(8)).result()["y"], create_rows(2))


def test_a_refused_model_is_closed(gate):
    with pytest.raises(hal.OptionError):
        hal.compile(NEG_MODEL, backends=["gate"], max_batch=2, shapes={"x": (1, 4)})
    assert gate.executor_count == 0


def test_the_analysis_refuses_a_model_that_no_trial_can_run():
    text = """f (float[N, K] x) => (float[N, 3] y) {
        a = MatMul(x, eye)  [mixer] y = Softmax<axis=0>(a) }"""
    with pytest.raises(hal.OptionError, match="'mixer'"):
        hal.compile(
            parse_model(text, eye=np.eye(3, dtype=np.float32)), backends=["cpu"], max_batch=4
        )


def test_the_cached_analysis_depends_on_the_shapes_option(tmp_path):
    text = """f (float[N, K] x) => (float[?, 4] y) { y = Reshape(x, shape) }"""
    path = tmp_path / "m.onnx"
    path.write_bytes(parse_model(text, shape=[-1, 4]).SerializeToString())
    hal.compile(path, backends=["cpu"], max_batch=4, shapes={"x": (None, 4)}).close()
    with pytest.raises(hal.OptionError, match="reshapes the batch axis"):
        hal.compile(path, backends=["cpu"], max_batch=4)


def center_rows(inputs):
    """Simulate a backend that mixes rows, by changing its copy of the input."""
    inputs[0] -= inputs[0].mean(0)


def test_the_trial_refuses_a_backend_that_mixes_rows(gate):
    gate.on_run = center_rows
    with pytest.raises(hal.OptionError, match="in a trial"):
        hal.compile(NEG_MODEL, backends=["gate"], max_batch=4)


@pytest.mark.parametrize("independent", [True, False])
def test_real_requests_are_the_trial_where_random_ones_cannot_run(gate, independent, recwarn):
    """Only a width of 3 is valid, and the model does not declare it."""
    text = "f (float[N, K] x) => (float[N, 3] y) { y = MatMul(x, eye) }"
    inputs = [np.float32([[i, 0, -i]]) for i in range(4)]
    proto = parse_model(text, eye=np.eye(3, dtype=np.float32))
    wait_for_gate = gate.on_run

    def run_backend(arrays):
        wait_for_gate(arrays)
        if not independent and len(arrays[0]) > 1:
            center_rows(arrays)

    gate.on_run = run_backend
    with hal.compile(proto, backends=["gate"], max_batch=4) as compiled:
        for _ in range(2):
            futures, batch_sizes = run_backlog(gate, compiled, inputs)
            for x, future in zip(inputs, futures, strict=True):
                np.testing.assert_array_equal(future.result()["y"], x)
    assert batch_sizes == ([4] if independent else [1, 1, 1, 1])
    assert any("max_batch is turned off" in str(w.message) for w in recwarn) != independent


@pytest.mark.download
def test_minilm_is_batched_unless_dynamically_quantized():
    batch = real_models.create_inputs("minilm", batch=8, length=12)
    feeds = [{name: value[i : i + 1] for name, value in batch.items()} for i in range(8)]
    with hal.compile(
        real_models.get_model_path("minilm"), backends=["cpu"], max_batch=8
    ) as compiled:
        for feed, future in [(feed, compiled.submit(feed)) for feed in feeds]:
            for name, expected in compiled.run(feed).items():
                np.testing.assert_allclose(future.result()[name], expected, atol=1e-4)
    with pytest.raises(hal.OptionError, match="not independent"):
        hal.compile(real_models.get_model_path("minilm-int8"), backends=["cpu"], max_batch=8)
