"""Views and addresses, against numpy."""

import operator

import numpy as np
import pytest

from hal.codegen.addressing import compute_address
from hal.codegen.expressions import INDEX, Expression, Opcode
from hal.codegen.views import View
from hal.plugin import create_symbol

INDEX_OPERATIONS = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.floordiv,
    Opcode.REMAINDER: operator.mod,
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_variable(value):
    return Expression(Opcode.VARIABLE, INDEX, value=value)


def evaluate_address(expression):
    if not expression.operands:
        return expression.value
    return INDEX_OPERATIONS[expression.opcode](*map(evaluate_address, expression.operands)) % 2**32


def draw_factors(rng, count):
    shape = []
    while count > 1:
        shape.append(int(rng.choice([n for n in range(1, count + 1) if count % n == 0])))
        count //= shape[-1]
    return shape


def draw_view(rng):
    array = np.arange(360).reshape(draw_factors(rng, 360))
    order = rng.permutation(array.ndim).tolist()
    view, array = View.from_array(array).select_axes(order), array.transpose(order)
    if rng.random() < 0.5:
        array = array[:: -2 if len(array) > 2 else 1]
        view = view.slice(0, view.shape[0] - 1, len(array), -2) if view.shape[0] > 2 else view
    if rng.random() < 0.5:
        view, array = view.expand((2, *view.shape)), np.broadcast_to(array, (2, *array.shape))
    return view, array


def test_a_reshape_is_a_view_exactly_where_numpys_is(rng):
    for _ in range(300):
        view, array = draw_view(rng)
        shape = draw_factors(rng, array.size)
        reshaped = view.reshape(shape)
        assert (reshaped is not None) == np.shares_memory(array.reshape(shape), array)
        if reshaped:
            np.testing.assert_array_equal(reshaped.to_array(), array.reshape(shape))


def test_addresses_are_correct_for_any_split_of_the_position(rng):
    for _ in range(300):
        view, array = draw_view(rng)
        extents = draw_factors(rng, array.size)
        digits = [create_variable(digit.ravel()) for digit in np.indices(extents)]
        address = compute_address(view, list(zip(digits, extents, strict=True)))
        np.testing.assert_array_equal(evaluate_address(address), array.ravel())


@pytest.mark.parametrize("row_count", [2, 1000, create_symbol("N")])
def test_the_address_of_a_bias_is_the_column(row_count):
    bias = View.from_array(np.zeros(8)).expand((row_count, 8))
    row, column = create_variable("row"), create_variable("column")
    assert compute_address(bias, [(row, row_count), (column, 8)]) is column
