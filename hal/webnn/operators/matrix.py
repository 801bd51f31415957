"""Matrix products."""

from hal.webnn.arguments import broadcast_shapes, check_broadcastable
from hal.webnn.datatypes import FLOAT_TYPES, parse_coefficient
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec


def _check_inner_dimensions(a_columns: int, b_rows: int, a: MLOperand, b: MLOperand) -> None:
    if a_columns != b_rows:
        raise ValidationError(
            f"a {list(a.shape)} has {a_columns} columns, but b {list(b.shape)} has {b_rows} rows"
        )


class MatrixOperators(BuilderBase):
    @define_operator(a=OperandSpec(FLOAT_TYPES, min_rank=2), b=OperandSpec("a", min_rank=2))
    def matmul(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return the matrix product over the last two axes. Leading axes are broadcast."""
        _check_inner_dimensions(a.shape[-1], b.shape[-2], a, b)
        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return self._create_result(self._emitter.add("MatMul", a, b), a, shape)

    @define_operator(
        a=OperandSpec(FLOAT_TYPES, 2), b=OperandSpec("a", 2), c=OperandSpec("a", max_rank=2)
    )
    def gemm(
        self,
        a: MLOperand,
        b: MLOperand,
        *,
        c: MLOperand | None = None,
        alpha: float = 1,
        beta: float = 1,
        a_transpose: bool = False,
        b_transpose: bool = False,
        label: str = "",
    ) -> MLOperand:
        """Return alpha * a @ b + beta * c, optionally transposing a or b. c is broadcast."""
        a_rows, a_columns = a.shape[::-1] if a_transpose else a.shape
        b_rows, b_columns = b.shape[::-1] if b_transpose else b.shape
        _check_inner_dimensions(a_columns, b_rows, a, b)
        if c is not None:
            check_broadcastable("c", c.shape, (a_rows, b_columns))
        product = self._emitter.add(
            "Gemm",
            a,
            b,
            c,
            alpha=parse_coefficient("alpha", alpha, a.data_type),
            beta=parse_coefficient("beta", beta, a.data_type),
            transA=int(bool(a_transpose)),
            transB=int(bool(b_transpose)),
        )
        return self._create_result(product, a, (a_rows, b_columns))
