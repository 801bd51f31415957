"""The builder state that all operators share, and the decorator that defines an operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast, overload

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from hal.webnn.arguments import Ints, parse_list
from hal.webnn.datatypes import (
    DataTypes,
    MLOperandDataType,
    cast_number,
    copy_constant_data,
    create_descriptor,
    parse_data_type,
    validate_shape,
)
from hal.webnn.emitter import Emitter
from hal.webnn.errors import ErrorPrefix, InvalidStateError, ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.specs import OPERATORS, OperandSpec, OperatorSpec
from hal.webnn.state import ContextState
from hal.webnn.tensor import MLTensor, validate_tensor

Method = TypeVar("Method", bound=Callable[..., Any])


def define_operator(**operands: OperandSpec | DataTypes | str) -> Callable[[Method], Method]:
    """Register a builder method as an operator, with a spec or allowed types for each operand.

    The wrapper validates the operands, and prefixes errors with the operator's name and label.
    """
    operand_specs = {
        name: spec if isinstance(spec, OperandSpec) else OperandSpec(spec)
        for name, spec in operands.items()
    }

    def wrap_method(method: Method) -> Method:
        name = method.__name__
        spec = OPERATORS[name] = OperatorSpec(inspect.signature(method), operand_specs)

        @wraps(method)
        def call_operator(self: BuilderBase, *args: Any, **options: Any) -> Any:
            label = options.get("label", "")
            with ErrorPrefix(f"{name} {label!r}" if label else name):
                self._check_can_build()
                self._check_operands(spec, spec.bind_arguments((self, *args), options))
                if not isinstance(label, str):
                    raise ValidationError("label must be a string")
                self._emitter.begin_operator(name, label)
                return method(self, *args, **options)

        return cast(Method, call_operator)

    return wrap_method


class BuilderBase:
    """A graph under construction, with its inputs and constants. Subclasses add the operators."""

    def __init__(self, state: ContextState) -> None:
        self._state = state
        self._emitter = Emitter()
        self._has_built = False
        self._constant_tensors: list[MLTensor] = []
        self._sigmoid_inputs: dict[ir.Value, ir.Value] = {}
        """Maps the output of each sigmoid that is decomposed into several nodes to its input."""

    def input(self, name: str, shape: Ints, data_type: MLOperandDataType = "float32") -> MLOperand:
        """Add a graph input. `name` must be unique among the inputs."""
        with ErrorPrefix(f"input {name!r}"):
            self._check_can_build()
            _check_name(name)
            if name in self._emitter.inputs:
                raise ValidationError("another input has this name")
            desc = create_descriptor(name, shape, data_type)
        shape, data_type = desc.static_shape or (), parse_data_type(data_type)
        value = self._emitter.add_input(name, shape, data_type)
        return MLOperand(self, value, shape, data_type, is_result=False)

    @overload
    def constant(self, data_type: MLOperandDataType, value: float, /) -> MLOperand: ...

    @overload
    def constant(
        self,
        value: ArrayLike | bytes | MLTensor,
        shape: Ints | None = None,
        data_type: MLOperandDataType | None = None,
    ) -> MLOperand: ...

    def constant(self, value: Any, shape: Any = None, data_type: Any = None) -> MLOperand:
        """Add a constant: a copy of an array, or the contents of a constant `MLTensor`.

        An array keeps its type unless `data_type` is set. Python numbers become float32 or int32.
        Flat data and raw bytes need a `shape`. `constant("float32", 0.5)` creates a scalar.
        """
        with ErrorPrefix("constant"):
            self._check_can_build()
            if isinstance(value, str):  # the scalar overload: `shape` is the number
                array = cast_number("the value", shape, parse_data_type(value))
            elif isinstance(value, MLTensor):
                if not validate_tensor("the tensor", value, self._state).constant:
                    raise ValidationError("the tensor is not from create_constant_tensor")
                if shape is not None or data_type is not None:
                    raise ValidationError("shape and data_type cannot be passed with a tensor")
                self._constant_tensors.append(value)
                array = np.asarray(value._storage)
            else:
                array = copy_constant_data(value, shape, data_type)
        constant = self._emitter.add_constant(array)
        return MLOperand(self, constant, array.shape, parse_data_type(array.dtype), is_result=False)

    def _finalize_model(self, outputs: Mapping[str, MLOperand]) -> tuple[ir.Model, dict[str, str]]:
        """Validate `outputs`, mark the builder as used, and return `Emitter.build_model`."""
        with ErrorPrefix("build"):
            self._check_can_build()
            if not isinstance(outputs, Mapping) or not outputs:
                raise ValidationError("outputs must be a non-empty dict of operands by name")
            for name, operand in outputs.items():
                _check_name(name)
                if not self._validate_operand(f"output {name!r}", operand)._is_result:
                    raise ValidationError(
                        f"output {name!r} is an input or a constant: pass it through identity()"
                    )
            for tensor in self._constant_tensors:
                validate_tensor("a constant's tensor", tensor, self._state)
        emitter, self._has_built = self._emitter, True
        self._emitter, self._constant_tensors = Emitter(), []  # release the graph and its weights
        return emitter.build_model({name: operand._value for name, operand in outputs.items()})

    def _check_can_build(self) -> None:
        self._state.check_not_lost()
        if self._has_built:
            raise InvalidStateError("this builder has built its graph: create a new MLGraphBuilder")

    def _validate_operand(self, name: str, operand: object) -> MLOperand:
        """Return `operand` if it is an MLOperand of this builder, and raise otherwise."""
        if not isinstance(operand, MLOperand):
            raise ValidationError(
                f"{name} must be an MLOperand, not {type(operand).__name__}; "
                "builder.constant() creates one from an array"
            )
        if operand._builder is not self:
            raise ValidationError(f"{name} is from another builder")
        return operand

    def _check_operands(self, spec: OperatorSpec, arguments: Mapping[str, Any]) -> None:
        for name, operand_spec in spec.operands.items():
            argument = arguments.get(name)
            if argument is None and spec.is_optional(name):
                continue
            for item in parse_list(name, argument) if operand_spec.is_list else (argument,):
                operand_spec.check_operand(name, self._validate_operand(name, item), arguments)

    def _create_result(
        self,
        value: ir.Value,
        like: MLOperand,
        shape: Iterable[int] | None = None,
        data_type: MLOperandDataType | None = None,
    ) -> MLOperand:
        """Wrap `value` as an operand. `shape` and `data_type` default to those of `like`."""
        shape = validate_shape(like.shape if shape is None else shape, "the output shape")
        return MLOperand(self, value, shape, data_type or like.data_type)

    def _emit_unary(self, op_type: str, input: MLOperand, **attrs: Any) -> MLOperand:
        return self._create_result(self._emitter.add_elementwise(op_type, input, **attrs), input)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValidationError(f"a name must be a non-empty string, not {name!r}")
