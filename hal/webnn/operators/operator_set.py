"""Combines all operator families into one class."""

from hal.webnn.operators.activations import ActivationOperators
from hal.webnn.operators.arithmetic import ArithmeticOperators
from hal.webnn.operators.convolution import ConvolutionOperators
from hal.webnn.operators.data_movement import DataMovementOperators
from hal.webnn.operators.indexing import IndexingOperators
from hal.webnn.operators.logic import LogicalOperators
from hal.webnn.operators.matrix import MatrixOperators
from hal.webnn.operators.normalization import NormalizationOperators
from hal.webnn.operators.pooling import PoolingOperators
from hal.webnn.operators.quantization import QuantizationOperators
from hal.webnn.operators.recurrent import RecurrentOperators
from hal.webnn.operators.reductions import ReductionOperators
from hal.webnn.operators.resampling import ResamplingOperators


class OperatorSet(
    ActivationOperators,
    ArithmeticOperators,
    ConvolutionOperators,
    DataMovementOperators,
    IndexingOperators,
    LogicalOperators,
    MatrixOperators,
    NormalizationOperators,
    PoolingOperators,
    QuantizationOperators,
    RecurrentOperators,
    ReductionOperators,
    ResamplingOperators,
):
    """A builder with every WebNN operator. `MLGraphBuilder` adds compilation."""
