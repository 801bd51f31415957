import pytest

import hal
from hal.runtime.execution.engine import BackendRef
from hal.runtime.recovery.circuit_breaker import BreakerState, CircuitBreaker, PlanChange
from tests.fakes import FakePlugin

NPU, OTHER_NPU = BackendRef("npu", "npu"), BackendRef("other", "other")
CPU = BackendRef("host", "host", is_cpu=True)


@pytest.fixture
def breaker(register, clock):
    for backend in (NPU, OTHER_NPU, CPU):
        register(FakePlugin(backend.plugin))
    return CircuitBreaker(is_cpu_last_resort=True)


def record_losses(breaker, backend, count):
    for _ in range(count):
        breaker.record_loss(backend, "unplugged")


def record_success(breaker, *backends):
    return breaker.record_success(breaker.generation, backends)


def fall_back_to_cpu(breaker):
    record_losses(breaker, NPU, 3)
    return record_success(breaker, CPU)


def try_begin_probe(breaker):
    """Return whether the breaker invalidated the plans."""
    calls = []
    breaker.begin_probe_if_due(lambda: calls.append(None))
    return bool(calls)


def is_offline(backend):
    return hal.get_backend(backend.backend).status == "offline"


def test_a_success_closes_a_retrying_breaker_and_resets_the_count(breaker):
    for _ in range(2):
        assert breaker.state is BreakerState.CLOSED
        record_losses(breaker, NPU, 2)
        assert (breaker.state, is_offline(NPU)) == (BreakerState.RETRYING, False)
        assert record_success(breaker, NPU) == PlanChange()


def test_losses_are_counted_by_plugin(breaker):
    record_losses(breaker, NPU, 2)
    record_losses(breaker, OTHER_NPU, 2)
    assert breaker.state is BreakerState.RETRYING
    record_losses(breaker, NPU, 1)
    assert breaker.state is BreakerState.OPEN
    assert breaker.get_offline_reasons() == {
        NPU: "it was lost 3 times in a row, last with: unplugged"
    }


def test_a_run_that_started_before_the_loss_does_not_close_the_breaker(breaker):
    generation = breaker.generation
    record_losses(breaker, NPU, 1)
    breaker.record_success(generation, [NPU])
    assert breaker.state is BreakerState.RETRYING


def test_the_breaker_stays_open_on_the_fallback_until_the_backoff_expires(breaker, clock):
    assert fall_back_to_cpu(breaker) == PlanChange(excluded_backends={NPU})
    clock.now += 59
    assert not try_begin_probe(breaker)
    assert (breaker.state, is_offline(NPU)) == (BreakerState.OPEN, True)
    clock.now += 2
    assert try_begin_probe(breaker)
    assert (breaker.state, is_offline(NPU)) == (BreakerState.HALF_OPEN, False)
    assert not try_begin_probe(breaker)


def test_a_successful_probe_closes_the_breaker_and_resets_the_backoff(breaker, clock):
    for _ in range(2):
        fall_back_to_cpu(breaker)
        clock.now += 61
        assert try_begin_probe(breaker)
        assert record_success(breaker, NPU) == PlanChange(restored_backends={NPU})
        assert breaker.state is BreakerState.CLOSED


def test_each_failed_probe_doubles_the_backoff_up_to_an_hour(breaker, clock):
    fall_back_to_cpu(breaker)
    for backoff_seconds in (60, 120, 240, 480, 960, 1920, 3600, 3600):
        clock.now += backoff_seconds - 1
        assert not try_begin_probe(breaker)
        clock.now += 2
        assert try_begin_probe(breaker)
        loss_counts = breaker.loss_counts
        record_losses(breaker, NPU, 1)
        assert (breaker.state, is_offline(NPU)) == (BreakerState.OPEN, True)
        assert breaker.has_probe_failed(loss_counts)
        record_success(breaker, CPU)


def test_a_loss_of_the_fallback_is_not_a_failed_probe(breaker):
    fall_back_to_cpu(breaker)
    loss_counts = breaker.loss_counts
    record_losses(breaker, CPU, 1)
    assert (breaker.state, breaker.has_probe_failed(loss_counts)) == (BreakerState.RETRYING, False)
    record_success(breaker, CPU)
    assert breaker.state is BreakerState.OPEN


def test_only_a_success_leaves_no_fallback(breaker):
    record_losses(breaker, NPU, 3)
    breaker.record_no_fallback()
    with breaker.lift_suspensions(breaker.get_offline_reasons()):
        assert not is_offline(NPU)
    assert is_offline(NPU)
    loss_counts = breaker.loss_counts
    record_losses(breaker, NPU, 1)
    assert breaker.state is BreakerState.NO_FALLBACK
    assert not breaker.has_probe_failed(loss_counts)
    assert record_success(breaker, NPU) == PlanChange()
    assert (breaker.state, is_offline(NPU)) == (BreakerState.CLOSED, False)


@pytest.mark.usefixtures("breaker")
@pytest.mark.parametrize(
    ("is_cpu_last_resort", "expected"),
    [(True, BreakerState.NO_FALLBACK), (False, BreakerState.OPEN)],
)
def test_the_cpu_has_a_fallback_only_if_it_is_not_the_last_resort(is_cpu_last_resort, expected):
    breaker = CircuitBreaker(is_cpu_last_resort=is_cpu_last_resort)
    record_losses(breaker, CPU, 3)
    assert breaker.state is expected
