from hal import webnn
from hal.webnn.operators.specs import OPERATORS
from tests.fakes import FakePlugin


def test_with_the_reference_backend_the_limits_are_the_specifications(context):
    limits = context.op_support_limits()
    for name, spec in OPERATORS.items():
        for operand, operand_spec in spec.operands.items():
            types = (
                spec.operands[operand_spec.types].types
                if isinstance(operand_spec.types, str)
                else operand_spec.types
            )
            assert set(limits[name][operand]["data_types"]) == set(types), (name, operand)
            ranks = {"min": operand_spec.ranks[0], "max": operand_spec.ranks[-1]}
            assert limits[name][operand]["rank_range"] == ranks, (name, operand)
    assert limits["lesser"]["output"]["data_types"] == ["uint8"]
    assert limits["arg_max"]["output"]["rank_range"] == {"min": 0, "max": 8}
    assert limits["lstm"]["output2"]["rank_range"] == {"min": 4, "max": 4}
    limits["add"].clear()
    assert context.op_support_limits()["add"]


FLOATS = {"float32", "float16"}
ALL_TYPES = FLOATS | {"int32", "uint32", "int64", "uint64", "int8", "uint8"}
# The specification's allowed data types for each first operand. Other operators allow FLOATS.
ALLOWED_TYPES = {
    name: data_types
    for data_types, names in [
        (ALL_TYPES, "add sub mul div max min pow arg_max arg_min reduce_max reduce_min max_pool2d"),
        (ALL_TYPES, "equal not_equal greater greater_or_equal lesser lesser_or_equal cast clamp"),
        (ALL_TYPES, "gather gather_elements gather_nd scatter_elements scatter_nd identity"),
        (ALL_TYPES, "concat expand pad reshape reverse slice split tile transpose triangular"),
        (ALL_TYPES - {"int8", "uint8"}, "cumulative_sum reduce_l1 reduce_product reduce_sum reduce_sum_square"),
        (FLOATS | {"int64", "int32", "int8"}, "abs neg sign relu prelu"),
        (FLOATS | {"int8", "uint8"}, "resample2d"),
        ({"int8", "uint8", "int32", "uint32"}, "dequantize_linear"),
        ({"uint8"}, "logical_and logical_not logical_or logical_xor where"),
    ]
    for name in names.split()
}  # fmt: skip


def test_operators_allow_the_specified_data_types():
    actual = {
        name: set(next(iter(spec.operands.values())).types) for name, spec in OPERATORS.items()
    }
    assert actual == dict.fromkeys(OPERATORS, FLOATS) | ALLOWED_TYPES


def test_the_largest_tensor_matches_max_tensor_byte_length(context, builder):
    assert builder.input("x", [2**31 - 1], "int64").shape == (2**31 - 1,)
    assert context.op_support_limits()["max_tensor_byte_length"] == 8 * (2**31 - 1)


def test_the_limits_come_from_the_backend(register):
    def is_supported(op):
        return op.type in ("Add", "Mul") or (op.type == "Conv" and len(op.inputs) == 2)

    register(
        FakePlugin(
            "toy", is_supported, dtypes=("float32", "int8"), max_rank=5, max_tensor_bytes=999
        )
    )
    limits = webnn.create_context(backends=["toy", "cpu"]).op_support_limits("toy")
    expected = {"data_types": ["float32", "int8"], "rank_range": {"min": 0, "max": 5}}
    assert limits["add"]["b"] == limits["input"] == expected
    assert limits["linear"]["input"]["data_types"] == ["float32"]
    assert limits["conv2d"]["filter"]["data_types"] == ["float32"]
    assert limits["conv2d"]["bias"]["data_types"] == limits["exp"]["input"]["data_types"] == []
    assert limits["max_tensor_byte_length"] == 999
