"""Rules for arithmetic operators, network layers and classical machine learning."""

from __future__ import annotations

from collections.abc import Iterable

from hal.runtime.scheduling.rows.sizes import ONE, UNKNOWN, Shape, Size, multiply_all
from hal.runtime.scheduling.rows.values import (
    ALL_INPUTS,
    NodeContext,
    RuleTable,
    broadcast_shapes,
    match_dimensions,
    normalize_axis,
    replace_dimension,
    require,
    require_no_batch,
)

RULES = RuleTable()
_ML, _MICROSOFT = "ai.onnx.ml", "com.microsoft"

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not
    Or PRelu Pow Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
_REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
"""


def _get_leading_batch(context: NodeContext, min_rank: int = 2) -> Size:
    """Return the first dimension of input 0, for an operator that mixes all other axes."""
    shape = context.get_shape()
    require(len(shape) >= min_rank, "operates along the batch axis")
    require_no_batch(shape[1:])
    return shape[0]


def _require_scalars(context: NodeContext, indices: Iterable[int]) -> None:
    for index in filter(context.has_input, indices):
        is_scalar = multiply_all(context.get_shape(index)) == ONE
        require(is_scalar, f"has a quantization parameter per row in input {index}")


@RULES.register(_ELEMENTWISE, batched_inputs=ALL_INPUTS)
@RULES.register("Gelu FastGelu BiasGelu QuickGelu", domain=_MICROSOFT)
@RULES.register("QLinearSigmoid QLinearLeakyRelu", domain=_MICROSOFT)
@RULES.register("QLinearAdd QLinearMul", domain=_MICROSOFT, batched_inputs=[0, 3])
@RULES.register("Binarizer CategoryMapper LabelEncoder", domain=_ML)
def _infer_elementwise(context: NodeContext) -> Shape:
    require(context.get_attribute("axis") is None, "uses the broadcasting of opsets before 7")
    return broadcast_shapes(*context.get_shapes())


@RULES.register("Dropout")
def _infer_dropout(context: NodeContext) -> list[Shape]:
    """Keep the input's shape.

    The interpreter has refused training mode, which is random.
    """
    return [context.get_shape()] * 2


@RULES.register("QuantizeLinear DequantizeLinear")
@RULES.register("QuantizeLinear DequantizeLinear", domain=_MICROSOFT)
def _infer_quantization(context: NodeContext) -> Shape:
    shape = context.get_shape()
    require(not context.get_attribute("block_size"), "has a scale for each block of the batch")
    if multiply_all(context.get_shape(1)) != ONE:
        require_no_batch([shape[normalize_axis(context.get_attribute("axis", 1), len(shape))]])
    return shape


def _reduce_axes(context: NodeContext, axes: Iterable[int]) -> Shape:
    shape = context.get_shape()
    for axis in sorted({normalize_axis(axis, len(shape)) for axis in axes}, reverse=True):
        shape = replace_dimension(shape, axis, *[ONE] * bool(context.get_attribute("keepdims", 1)))
    return shape


@RULES.register(_REDUCTIONS)
def _infer_reduction(context: NodeContext) -> Shape:
    axes = context.get_constants(1, "axes", ())
    if axes or context.get_attribute("noop_with_empty_axes"):
        return _reduce_axes(context, axes)
    return _reduce_axes(context, range(len(context.get_shape())))


@RULES.register("ArgMax ArgMin")
def _infer_arg_reduction(context: NodeContext) -> Shape:
    return _reduce_axes(context, [context.get_attribute("axis", 0)])


@RULES.register("TopK")
def _infer_top_k(context: NodeContext) -> list[Shape]:
    count, axis = context.get_elements(1, "k")[0], context.get_attribute("axis", -1)
    return [replace_dimension(context.get_shape(), axis, count)] * 2


def _keep_shape(context: NodeContext, mixed_axes: Iterable[int]) -> Shape:
    shape = context.get_shape()
    require_no_batch(shape[normalize_axis(axis, len(shape))] for axis in mixed_axes)
    return shape


@RULES.register("Softmax LogSoftmax Hardmax")
def _infer_softmax(context: NodeContext) -> Shape:
    if context.opset >= 13:
        return _keep_shape(context, [context.get_attribute("axis", -1)])
    rank = len(context.get_shape())
    return _keep_shape(context, range(normalize_axis(context.get_attribute("axis", 1), rank), rank))


@RULES.register("LpNormalization")
def _infer_lp_normalization(context: NodeContext) -> Shape:
    return _keep_shape(context, [context.get_attribute("axis", -1)])


@RULES.register("MeanVarianceNormalization")
def _infer_mean_variance_normalization(context: NodeContext) -> Shape:
    return _keep_shape(context, context.get_attribute("axes") or (0, 2, 3))


@RULES.register("CumSum CumProd")
def _infer_cumulative(context: NodeContext) -> Shape:
    return _keep_shape(context, context.get_constants(1))


@RULES.register("Trilu")
def _infer_trilu(context: NodeContext) -> Shape:
    return _keep_shape(context, [-2, -1])


@RULES.register("Det")
def _infer_determinant(context: NodeContext) -> Shape:
    return _keep_shape(context, [-2, -1])[:-2]


@RULES.register("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _infer_layer_normalization(context: NodeContext) -> list[Shape]:
    shape = broadcast_shapes(*context.get_shapes())
    axis = normalize_axis(context.get_attribute("axis", -1), len(shape))
    require_no_batch(shape[axis:])
    statistics = shape[:axis] + (ONE,) * (len(shape) - axis)
    return [shape, statistics, statistics]


@RULES.register(
    "SkipLayerNormalization SkipSimplifiedLayerNormalization",
    domain=_MICROSOFT,
    batched_inputs=[0, 1],
)
def _infer_skip_layer_normalization(context: NodeContext) -> list[Shape]:
    shape = broadcast_shapes(*context.get_shapes())
    statistics = replace_dimension(shape, -1, ONE)
    return [shape, statistics, statistics, shape]


@RULES.register("BatchNormalization")
def _infer_batch_normalization(context: NodeContext) -> Shape:
    is_training = context.get_attribute("training_mode") or len(context.node.outputs) > 1
    require(not is_training, "computes statistics of the whole batch in training mode")
    return _keep_shape(context, [1]) if len(context.get_shape()) > 1 else context.get_shape()


@RULES.register("InstanceNormalization GroupNormalization LRN")
@RULES.register("Imputer Normalizer Scaler", domain=_ML)
def _infer_per_sample(context: NodeContext) -> Shape:
    _get_leading_batch(context)
    return context.get_shape()


@RULES.register("Conv ConvTranspose ConvInteger QLinearConv AveragePool LpPool MaxPool")
@RULES.register("DepthToSpace SpaceToDepth")
@RULES.register("QLinearAveragePool QLinearGlobalAveragePool", domain=_MICROSOFT)
def _infer_spatial(context: NodeContext) -> Shape:
    """Keep the batch axis, and leave all other sizes unknown.

    MaxPool's second output has no rule: its indices count the preceding rows.
    """
    return (_get_leading_batch(context), *[UNKNOWN] * (len(context.get_shape()) - 1))


@RULES.register("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def _infer_global_pool(context: NodeContext) -> Shape:
    shape = context.get_shape()
    require_no_batch(shape[2:])
    return shape[:2] + (ONE,) * (len(shape) - 2)


@RULES.register("GridSample", batched_inputs=[0, 1])
def _infer_grid_sample(context: NodeContext) -> Shape:
    data, grid = context.get_shapes()
    return (match_dimensions(_get_leading_batch(context), grid[0]), data[1], *grid[1:-1])


@RULES.register("STFT")
def _infer_stft(context: NodeContext) -> Shape:
    return (_get_leading_batch(context), UNKNOWN, UNKNOWN, Size(2))


@RULES.register("DFT")
def _infer_dft(context: NodeContext) -> Shape:
    (axis,) = context.get_constants(2, "axis", [1 if context.opset < 20 else -2])
    return replace_dimension(replace_dimension(context.get_shape(), axis, UNKNOWN), -1, UNKNOWN)


def _multiply_matrices(left: Shape, right: Shape) -> Shape:
    require_no_batch([left[-1], right[-2:][0]])
    columns = right[-1:] if len(right) > 1 else ()
    return (*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns)


@RULES.register("MatMul MatMulInteger", batched_inputs=[0, 1])
def _infer_matmul(context: NodeContext) -> Shape:
    _require_scalars(context, [2] if context.get_input(1).is_shared else [2, 3])
    return _multiply_matrices(context.get_shape(0), context.get_shape(1))


@RULES.register("QLinearMatMul", batched_inputs=[0, 3])
def _infer_quantized_matmul(context: NodeContext) -> Shape:
    _require_scalars(context, [1, 2, 6, 7] + ([] if context.get_input(3).is_shared else [4, 5]))
    return _multiply_matrices(context.get_shape(0), context.get_shape(3))


@RULES.register("MatMulNBits", domain=_MICROSOFT)
def _infer_blockwise_matmul(context: NodeContext) -> Shape:
    return replace_dimension(context.get_shape(), -1, Size(context.get_attribute("N")))


@RULES.register("Gemm", batched_inputs=ALL_INPUTS)
def _infer_gemm(context: NodeContext) -> Shape:
    left, right, *bias = context.get_shapes()
    left = left[::-1] if context.get_attribute("transA") else left
    right = right[::-1] if context.get_attribute("transB") else right
    return broadcast_shapes(_multiply_matrices(left, right), *bias)


@RULES.register("QGemm", domain=_MICROSOFT)
def _infer_quantized_gemm(context: NodeContext) -> Shape:
    require(not context.get_attribute("transA"), "transposes its input")
    bias = context.get_shape(6) if context.has_input(6) else ()
    return broadcast_shapes((_get_leading_batch(context), UNKNOWN), bias)


def _expand_subscripts(term: str, rank: int) -> list[str]:
    """Give each axis a label. The axes of an ellipsis are numbered from the right."""
    before, _, after = term.partition("...")
    return [*before, *map(str, reversed(range(rank - len(before) - len(after)))), *after]


@RULES.register("Einsum", batched_inputs=ALL_INPUTS)
def _infer_einsum(context: NodeContext) -> Shape:
    terms, arrow, output = context.get_attribute("equation").replace(" ", "").partition("->")
    sizes: dict[str, Size] = {}
    for term, shape in zip(terms.split(","), context.get_shapes(), strict=True):
        for label, size in zip(_expand_subscripts(term, len(shape)), shape, strict=True):
            (sizes[label],) = broadcast_shapes((sizes.get(label, ONE),), (size,))
    if not arrow:
        output = "..." + "".join(sorted(s for s in sizes if s.isalpha() and terms.count(s) == 1))
    ellipsis_rank = sum(map(str.isdigit, sizes)) if "..." in output else 0
    labels = _expand_subscripts(output, len(output.replace("...", "")) + ellipsis_rank)
    require_no_batch(size for label, size in sizes.items() if label not in labels)
    return tuple(sizes[label] for label in labels)


def _match_batch_axes(context: NodeContext, size: Size, axes: dict[int, int]) -> None:
    """Require that each present input, by index, has the batch dimension `size` on its axis."""
    for index in filter(context.has_input, axes):
        shape, axis = context.get_shape(index), axes[index]
        require(shape[axis] == size, f"pairs the batch axis with a different axis in input {index}")


@RULES.register("LSTM GRU RNN", batched_inputs=[0, 4, 5, 6])
def _infer_recurrent(context: NodeContext) -> list[Shape]:
    shape, is_batch_first = context.get_shape(), context.get_attribute("layout", 0)
    axis = 0 if is_batch_first else 1
    batch, length = shape[axis], shape[1 - axis]
    require_no_batch([length, shape[2]])
    _match_batch_axes(context, batch, {4: 0, 5: axis, 6: axis})
    directions, _, width = context.get_shape(2)
    if is_batch_first:
        return [(batch, length, directions, width), *[(batch, directions, width)] * 2]
    return [(length, directions, batch, width), *[(directions, batch, width)] * 2]


def _infer_attention_outputs(
    context: NodeContext, per_row_inputs: list[int], bias_input: int
) -> list[Shape]:
    batch = _get_leading_batch(context, 3)
    _match_batch_axes(context, batch, dict.fromkeys(per_row_inputs, 0))
    scores = (batch, UNKNOWN, UNKNOWN, UNKNOWN)
    if context.has_input(bias_input):
        broadcast_shapes(scores, context.get_shape(bias_input))
    return [(*context.get_shape()[:-1], UNKNOWN), scores, scores, scores]


@RULES.register("Attention", batched_inputs=range(7))
def _infer_attention(context: NodeContext) -> list[Shape]:
    return _infer_attention_outputs(context, [1, 2, 4, 5, 6], 3)


@RULES.register("Attention", domain=_MICROSOFT, batched_inputs=[0, 3, 5])
def _infer_fused_attention(context: NodeContext) -> Shape:
    require(not context.has_input(4), "has a past state, whose second axis is the batch")
    return _infer_attention_outputs(context, [3], 5)[0]


@RULES.register("MultiHeadAttention", domain=_MICROSOFT, batched_inputs=[0, 1, 2, 4, 5, 6, 7])
def _infer_multi_head_attention(context: NodeContext) -> list[Shape]:
    require(len(context.get_shape()) == 3 and not context.has_input(9), "has an unsupported form")
    return _infer_attention_outputs(context, [1, 2, 4, 6, 7], 5)


@RULES.register("RotaryEmbedding", batched_inputs=range(4))
def _infer_rotary_embedding(context: NodeContext) -> Shape:
    batch, has_positions = _get_leading_batch(context), context.has_input(3)
    _match_batch_axes(context, batch, {3: 0} if has_positions else {1: 0, 2: 0})
    if has_positions:
        require_no_batch(context.get_shape(1) + context.get_shape(2))
    return context.get_shape()


@RULES.register("EmbedLayerNormalization", domain=_MICROSOFT, batched_inputs=[0, 1, 7])
def _infer_embedding_normalization(context: NodeContext) -> list[Shape]:
    batch = _get_leading_batch(context)
    _match_batch_axes(context, batch, {1: 0, 7: 0})
    if context.has_input(8):
        broadcast_shapes(context.get_shape(), context.get_shape(8))
    embedding = (*context.get_shape(), context.get_shape(2)[-1])
    return [embedding, (batch,), embedding]


@RULES.register("LinearClassifier SVMClassifier TreeEnsembleClassifier", domain=_ML)
def _infer_classifier(context: NodeContext) -> list[Shape]:
    batch = _get_leading_batch(context)
    return [(batch,), (batch, UNKNOWN)]


@RULES.register("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor", domain=_ML)
def _infer_regressor(context: NodeContext) -> Shape:
    return (_get_leading_batch(context), UNKNOWN)


@RULES.register("FeatureVectorizer", domain=_ML, batched_inputs=ALL_INPUTS)
def _infer_feature_vectorizer(context: NodeContext) -> Shape:
    batch = _get_leading_batch(context)
    require(min(map(len, context.get_shapes())) >= 2, "operates along the batch axis")
    _match_batch_axes(context, batch, dict.fromkeys(range(len(context.inputs)), 0))
    return (batch, UNKNOWN)


@RULES.register("ZipMap", domain=_ML)
def _infer_zip_map(context: NodeContext) -> Shape:
    """The result is a list with one map per row. `SequenceAt` cannot take a list of maps."""
    return (_get_leading_batch(context),)


@RULES.register("OneHotEncoder", domain=_ML)
def _infer_one_hot_encoder(context: NodeContext) -> Shape:
    categories = context.get_attribute("cats_int64s") or context.get_attribute("cats_strings", ())
    return (*context.get_shape(), Size(len(categories)))


@RULES.register("ArrayFeatureExtractor", domain=_ML, batched_inputs=[0, 1])
def _infer_array_feature_extractor(context: NodeContext) -> Shape:
    data, indices = context.get_shapes()
    require_no_batch(indices[1:])
    count = multiply_all(indices).with_outer((indices[0].outer if indices else None) or ONE)
    return replace_dimension(data if len(data) > 1 else (ONE, *data), -1, count)


@RULES.register("CDist", domain=_MICROSOFT)
def _infer_distances(context: NodeContext) -> Shape:
    return (_get_leading_batch(context), context.get_shape(1)[0])
