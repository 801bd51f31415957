"""The generated cases are valid ONNX, seeded, and vary every attribute."""

from collections import defaultdict

import onnx
import pytest

from hal.conformance import cases

UNVARIED_ATTRIBUTES = {
    "saturate": "only for float8, which onnx's node cases cover",
    "round_mode": "only for float8",
    "stash_type": "the standard's bodies take only float32",
    "precision": "a hint for the division's type",
    "training_mode": "onnx's node cases cover it",
    "consumed_inputs": "removed in opset 6",
}


@pytest.fixture(scope="module")
def generated_cases():
    return {
        case.id: case.build()
        for group in cases.GENERATED_GROUPS
        for case in cases.iter_cases(group, 0)
    }


def test_models_are_valid_and_expected_outputs_match_shape_inference(generated_cases):
    for case_id, case_data in generated_cases.items():
        model = onnx.shape_inference.infer_shapes(
            case_data.model, check_type=True, strict_mode=True
        )
        for output, value in zip(model.graph.output, case_data.compute_expected()[0], strict=True):
            tensor = output.type.tensor_type
            assert onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) == value.dtype, case_id
            for dim, size in zip(tensor.shape.dim, value.shape, strict=False):
                assert dim.dim_value == size or not dim.HasField("dim_value"), case_id
            tensor.shape.SetInParent()
        onnx.checker.check_model(model)


def test_every_attribute_takes_a_value_other_than_its_default(generated_cases):
    varied_attributes = defaultdict(set)
    for case_id, case_data in generated_cases.items():
        for node in case_data.model.graph.node if case_id.startswith("op/") else ():
            schema = onnx.defs.get_schema(node.op_type, case_data.model.opset_import[0].version)
            get_value = onnx.helper.get_attribute_value
            varied_attributes[node.op_type] |= {
                a.name
                for a in node.attribute
                if get_value(a) != get_value(schema.attributes[a.name].default_value)
            }
    unvaried_attributes = {
        op: set(onnx.defs.get_schema(op).attributes) - names - set(UNVARIED_ATTRIBUTES)
        for op, names in varied_attributes.items()
    }
    assert {op: names for op, names in unvaried_attributes.items() if names} == {}


def test_a_case_depends_on_its_id_and_the_seed_alone(generated_cases):
    def build_case(seed):
        case_data = next(
            c for c in cases.iter_cases("op", seed) if c.id == "op/Conv/float32/5"
        ).build()
        return case_data.model, case_data.feeds[1]["x0"].tobytes()

    default_case = generated_cases["op/Conv/float32/5"]
    assert (
        build_case(0)
        == (default_case.model, default_case.feeds[1]["x0"].tobytes())
        != build_case(1)
    )
