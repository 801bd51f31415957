"""Compares each operator with LiteRT: alone, with NCHW inputs, and with dynamic sizes."""

import copy
import re
from pathlib import Path

import pytest

import hal
from hal.formats.tflite import ops  # noqa: F401
from hal.formats.tflite.context import CONVERTERS
from tests.formats.tflite import graphs
from tests.formats.tflite.cases import CASES
from tests.formats.tflite.writer import (
    assert_close,
    create_interpreter,
    invoke_interpreter,
    make_constant,
    make_output,
    make_single_op_model,
)


def parametrize_cases(cases):
    return pytest.mark.parametrize(
        "case", cases, ids=[f"{c.op_type}-{CASES.index(c)}" for c in cases]
    )


def find_image_inputs(net):
    """Return the indices of the inputs that a pool could produce."""
    return [
        i
        for i in net.graph.inputs
        if len(net.specs[i].shape) == 4 and net.specs[i].dtype in ("float32", "int8")
    ]


def assert_matches_litert(net, case, run_count=1, backends=("cpu",)):
    content = net.content
    interpreter = create_interpreter(content, case.resolver)
    with hal.compile(content, backends=backends, cache=False, threads=1) as compiled:
        stream = compiled.stream()
        for _ in range(run_count):
            assert_close(
                stream.run(net.feed).values(),
                invoke_interpreter(interpreter, net.feed),
                case.tolerance,
            )


@parametrize_cases(CASES)
def test_operator_matches_litert(case):
    assert_matches_litert(case.net, case, run_count=3)  # Later runs use the state of earlier ones.


@pytest.mark.slow
@parametrize_cases([case for case in CASES if find_image_inputs(case.net)])
def test_operator_with_nchw_inputs(case):
    net = copy.deepcopy(case.net)
    (operator,) = net.graph.operators
    for index in find_image_inputs(net):
        window = dict.fromkeys(("stride_h", "stride_w", "filter_height", "filter_width"), 1)
        source = net.specs[index]
        result = make_output(source.dtype, source.scale, source.zero_point, source.shape)
        pooled = net.add_tensor(net.add_operator("MAX_POOL_2D", [source], result, **window))
        operator.inputs = [pooled if operand == index else operand for operand in operator.inputs]
    net.graph.operators.reverse()
    assert_matches_litert(net, case)


@pytest.mark.slow
@parametrize_cases(
    [case for case in CASES if case.resolver != "AUTO" and "MATMUL" not in case.op_type]
)
def test_operator_with_dynamic_sizes(case):
    net = copy.deepcopy(case.net)
    for index in net.graph.inputs[:1]:
        tensor = net.graph.tensors[index]
        tensor.shapeSignature = [-1] * (len(tensor.shape) - 1) + tensor.shape[-1:]
    # cpu declines SAME padding of dynamic sizes where the stride exceeds the kernel size.
    assert_matches_litert(
        net, case, backends=["cpu", "reference"] if "POOL" in case.op_type else ["cpu"]
    )


def test_every_converter_is_tested():
    tested = {case.op_type for case in CASES} | graphs.list_operator_types()
    assert set(CONVERTERS) - tested == {"RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"}
    assert sum(name.isupper() for name in CONVERTERS) >= 90


@pytest.mark.parametrize("op_type", ["RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"])
def test_random_distribution_matches_litert(op_type):
    content = make_single_op_model(
        op_type, [make_constant([200, 500])], make_output(), seed=1, seed2=2
    ).content
    compiled = hal.compile(content, backends=["cpu"], cache=False)
    (actual,), (expected,) = (
        compiled.run({}).values(),
        invoke_interpreter(create_interpreter(content), {}),
    )
    assert actual.shape == expected.shape
    assert (actual.mean(), actual.std()) == pytest.approx(
        (expected.mean(), expected.std()), abs=0.03
    )
    assert "random numbers" in compiled.plan.notes[0]


def test_docs_list_all_builtin_operators():
    text = (Path(__file__).parents[3] / "docs" / "tflite.md").read_text(encoding="utf-8")
    table = text.partition("| Family | Operators |")[2].partition("\n\n")[0]
    builtin = sorted(name for name in CONVERTERS if name.isupper())
    assert sorted(re.findall(r"\b[A-Z][A-Z0-9_]+\b", table)) == builtin
    assert f"These {len(builtin)} builtin operators" in text
