"""Size expressions, checked against Python's integer arithmetic."""

import math
import operator
import pickle
import random

import numpy as np
import onnx_ir as ir
import pytest

from hal.ops.sizes import (
    ceil_divide,
    compile_sizes,
    compute_lower_bound,
    create_symbol,
    divide_exactly,
    get_symbols,
    max_size,
    min_size,
    parse_size,
    substitute_symbols,
)

a, b, c = map(create_symbol, "abc")
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (min_size, min),
    (max_size, max),
]


def generate_expression(rng, assignments, depth):
    """Return a random size, and its value under each assignment as plain integers compute it."""
    if not depth or rng.random() < 0.1:
        if rng.random() < 0.4:
            constant = rng.randint(-4, 9)
            return constant, [constant] * len(assignments)
        name = rng.choice("abc")
        return create_symbol(name), [assignment[name] for assignment in assignments]
    left, left_values = generate_expression(rng, assignments, depth - 1)
    right, right_values = generate_expression(rng, assignments, rng.randrange(depth))
    symbolic, concrete = rng.choice(OPERATIONS[:3] if 0 in right_values else OPERATIONS)
    return symbolic(left, right), list(map(concrete, left_values, right_values))


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_match_integer_arithmetic(seed):
    rng = random.Random(seed)
    for _ in range(300):
        assignments = [{name: rng.randint(0, 20) for name in "abc"} for _ in range(5)]
        size, expected = generate_expression(rng, assignments, 4)
        evaluate = compile_sizes([str(size)])
        assert [evaluate(assignment)[0] for assignment in assignments] == expected, size
        assert substitute_symbols(size, assignments[0]) == expected[0]
        assert compute_lower_bound(size) <= min(expected), size
        assert parse_size(str(size)) == size


def test_onnx_ir_parses_the_serialized_form():
    rng = random.Random(0)
    for _ in range(40):
        assignment = {name: rng.randint(1, 20) for name in "abc"}
        size, [expected] = generate_expression(rng, [assignment], 3)
        assert ir.SymbolicDim(str(size)).evaluate(assignment) == expected, size


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (384 * a * b // a, 384 * b),
        (4 * a % 4, 0),
        (a // a, 1),
        ((a + b) % (b + a), 0),
        ((a + b) * (a - b) // (a + b), a - b),
        (6 * a * b // (4 * a), 3 * b // 2),
        (((a - 1) // 2 + 1 - 1) // 2 + 1, ceil_divide(a, 4)),
        (a // 3 * 3 + a % 3, a),
        (min_size(a + b, a), a),
        (min_size(min_size(a, 512), a), min_size(512, a)),
        (max_size(a // 2, a), a),
        (min_size(a % 4, 3), a % 4),
        (divide_exactly(a + 1, 2), None),
        (np.int64(2) * a + np.int32(1), 2 * a + 1),
        (math.prod([a, 2, b]), b * a * 2),
        (pickle.loads(pickle.dumps(a // 2)), a // 2),
    ],
)
def test_normal_form(actual, expected):
    assert actual == expected
    assert type(actual) is type(expected)
    assert hash(actual) == hash(expected)


def test_expressions_have_no_ordering():
    with pytest.raises(TypeError):
        min(a, 1)


def test_division_by_zero_evaluates_to_zero():
    assert compile_sizes([str(a // b)])({"a": 3, "b": 0}) == [0]


def test_get_symbols_includes_nested_symbols():
    assert get_symbols(min_size(a // 2, b) + 1) == {"a", "b"}


@pytest.mark.parametrize("text", ["", "a b", "a**2", "a.b", "print(1, 2)", "1.5", "-" * 9999 + "a"])
def test_invalid_text_is_rejected(text):
    with pytest.raises(ValueError, match="is not a size expression"):
        compile_sizes([text])
