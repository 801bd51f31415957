"""Writes TFLite models with LiteRT's own schema, and runs them in LiteRT."""

import re
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

SAME, VALID = 0, 1
NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)

_REDUCERS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL")
_OPTION_TABLES = {
    name.lower(): (union, name)
    for union in ("", "2")
    for name in vars(getattr(schema, f"BuiltinOptions{union}"))
}
_IRREGULAR_OPTION_NAMES = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(_REDUCERS, "Reducer"),
    "CONV_3D_TRANSPOSE": "Conv3D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}


@dataclass(eq=False)
class TensorSpec:
    """A tensor to write. With a `value` it is a graph input, unless `is_constant` is set."""

    dtype: str
    shape: tuple = ()
    value: np.ndarray | None = None
    is_constant: bool = False
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    fields: dict = field(default_factory=dict)

    @property
    def output_spec(self):
        """A new output with the same type and quantization."""
        return make_output(self.dtype, self.scale, self.zero_point)


def make_input(value, scale=None, zero_point=0, **fields):
    value = _to_array(value)
    dtype = "string" if value.dtype.kind in "OS" else value.dtype.name
    return TensorSpec(dtype, value.shape, value, False, scale, zero_point, fields=fields)


def make_constant(value, scale=None, zero_point=0, axis=0, **fields):
    spec = make_input(value, scale, zero_point, **fields)
    spec.is_constant, spec.axis = True, axis
    return spec


def make_output(dtype="float32", scale=None, zero_point=0, shape=(), **fields):
    return TensorSpec(dtype, shape, scale=scale, zero_point=zero_point, fields=fields)


def make_variable(shape, dtype="float32", scale=None, zero_point=0):
    return make_output(dtype, scale, zero_point, shape, isVariable=True)


def _to_array(value):
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    array = np.array(value)
    return array.astype({"i": np.int32, "f": np.float32, "U": object}.get(array.dtype.kind, bool))


def _set_fields(table, **values):
    for name, value in values.items():
        name = re.sub(r"_(.)", lambda match: match[1].upper(), name)
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


class SubgraphWriter:
    """Writes a subgraph. `Net()` starts a model, and `Net(other)` adds a subgraph to that of `other`."""

    def __init__(self, parent=None):
        empty = {"buffers": [schema.BufferT()], "operatorCodes": [], "subgraphs": []}
        self.model = parent.model if parent else _set_fields(schema.ModelT(), version=3, **empty)
        self.subgraph_index = len(self.model.subgraphs)
        self.graph = _set_fields(
            schema.SubGraphT(), tensors=[], operators=[], inputs=[], outputs=[]
        )
        self.model.subgraphs.append(self.graph)
        self.specs = []

    def add_tensor(self, spec):
        """Add `spec` unless it is present, and return its tensor index."""
        if spec is None:
            return -1
        if spec not in self.specs:
            if spec.value is not None and not spec.is_constant:
                self.graph.inputs.append(len(self.specs))
            self.graph.tensors.append(self._create_tensor(spec))
            self.specs.append(spec)
        return self.specs.index(spec)

    def set_inputs(self, *specs):
        self.graph.inputs = [self.add_tensor(spec) for spec in specs]
        return specs

    def set_outputs(self, *specs):
        self.graph.outputs = [self.add_tensor(spec) for spec in specs]
        return self

    def add_operator(self, op_type, inputs, outputs=None, custom=None, **options):
        """Add an operator. By default, it has one output of the first input's type."""
        outputs = inputs[0].output_spec if outputs is None else outputs
        enum_value = getattr(schema.BuiltinOperator, op_type, schema.BuiltinOperator.CUSTOM)
        code = _set_fields(
            schema.OperatorCodeT(),
            builtinCode=enum_value,
            deprecatedBuiltinCode=min(enum_value, 127),
        )
        operator = _set_fields(
            schema.OperatorT(),
            opcodeIndex=len(self.model.operatorCodes),
            inputs=[self.add_tensor(spec) for spec in inputs],
            outputs=[
                self.add_tensor(spec)
                for spec in (outputs if isinstance(outputs, list) else [outputs])
            ],
        )
        code.version = 2 if op_type == "BROADCAST_TO" else 1  # LiteRT has no version 1.
        if custom is not None:
            code.customCode, operator.customOptions = op_type, list(custom)
        key = f"{_IRREGULAR_OPTION_NAMES.get(op_type, op_type).replace('_', '')}options".lower()
        if key in _OPTION_TABLES:
            union, name = _OPTION_TABLES[key]
            enum_value = getattr(getattr(schema, f"BuiltinOptions{union}"), name)
            setattr(operator, f"builtinOptions{union}Type", enum_value)
            table = _set_fields(getattr(schema, f"{name}T")(), **options)
            setattr(operator, f"builtinOptions{union}", table)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs

    def make_blockwise_constant(self, weights, scales, size=32, zeros=None, shape=None):
        """Return a constant of 4-bit `weights` with a scale for each block."""
        nibbles = weights.reshape(-1, 2).view(np.uint8) & 15
        indices = (
            self.add_tensor(make_constant(scales)),
            self.add_tensor(None if zeros is None else make_constant(zeros)),
        )
        details = schema.BlockwiseQuantizationT(*indices, size, shape)
        quantization = schema.QuantizationParametersT(detailsType=2, details=details)
        packed = nibbles[:, 0] | nibbles[:, 1] << 4
        return make_constant(packed, shape=list(weights.shape), type=17, quantization=quantization)

    def add_signature(self, key, inputs, outputs):
        inputs, outputs = (
            [
                _set_fields(schema.TensorMapT(), name=n, tensorIndex=self.add_tensor(s))
                for n, s in specs.items()
            ]
            for specs in (inputs, outputs)
        )
        entry = _set_fields(
            schema.SignatureDefT(), signatureKey=key, subgraphIndex=self.subgraph_index
        )
        entry.inputs, entry.outputs = inputs, outputs
        self.model.signatureDefs = [*(self.model.signatureDefs or []), entry]

    @property
    def feed(self):
        return {self.graph.tensors[i].name: self.specs[i].value for i in self.graph.inputs}

    @property
    def content(self):
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _create_tensor(self, spec):
        tensor = _set_fields(schema.TensorT(), name=f"t{len(self.specs)}", shape=list(spec.shape))
        tensor.type = getattr(schema.TensorType, spec.dtype.upper())
        if spec.scale is not None:
            scales = np.atleast_1d(np.float32(spec.scale))
            tensor.quantization = _set_fields(
                schema.QuantizationParametersT(),
                scale=scales,
                zeroPoint=np.full(scales.shape, spec.zero_point, np.int64),
                quantizedDimension=spec.axis,
            )
        if spec.is_constant:
            tensor.buffer = len(self.model.buffers)
            data = np.frombuffer(_serialize_array(spec.value), np.uint8)
            self.model.buffers.append(_set_fields(schema.BufferT(), data=data))
        return _set_fields(tensor, **spec.fields)


def _serialize_array(array):
    if array.dtype.kind != "O":
        return array.tobytes()
    strings = [string.encode() for string in array.ravel()]
    offsets = np.cumsum([4 * len(strings) + 8, *map(len, strings)])
    return np.array([len(strings), *offsets], "<i4").tobytes() + b"".join(strings)


def make_single_op_model(op_type, inputs, outputs=None, **options):
    """Return a model with one operator."""
    net = SubgraphWriter()
    results = net.add_operator(op_type, inputs, outputs, **options)
    return net.set_outputs(*(results if isinstance(results, list) else [results]))


def create_interpreter(content, resolver="BUILTIN_REF", delegate=None):
    def create_with_resolver(resolver):
        result = Interpreter(
            model_content=content,
            experimental_op_resolver_type=getattr(OpResolverType, resolver),
            experimental_delegates=[delegate] if delegate else None,
        )
        result.allocate_tensors()
        return result

    try:
        return create_with_resolver(resolver)
    except ValueError as error:
        if "Didn't find op" not in str(error):
            raise
        return create_with_resolver("BUILTIN_WITHOUT_DEFAULT_DELEGATES")  # No reference kernel.


def invoke_interpreter(interpreter, feed):
    """Run `interpreter` on the dict `feed`, resizing inputs as needed, and return its outputs."""
    pairs = list(zip(interpreter.get_input_details(), feed.values(), strict=True))
    if resized := [(d, value) for d, value in pairs if tuple(d["shape"]) != value.shape]:
        for detail, value in resized:
            interpreter.resize_tensor_input(detail["index"], value.shape)
        interpreter.allocate_tensors()
    for detail, value in pairs:
        interpreter.set_tensor(
            detail["index"], value.astype("S") if value.dtype == object else value
        )
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def assert_close(actual, expected, tolerance=0):
    """Compare floats within 1e-4 of the largest magnitude, and integers within `tolerance`."""
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        if b.dtype.kind in "OS":
            assert a.astype("U").tolist() == b.astype("S").astype("U").tolist()
            continue
        assert a.dtype == b.dtype
        atol = 1e-4 * np.abs(b).max(initial=0) if b.dtype.kind == "f" else tolerance
        np.testing.assert_allclose(a.astype(np.float64), b.astype(np.float64), 0, atol)
