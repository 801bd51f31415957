"""The description of scaled dot-product attention. Each target schedules it itself."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hal.codegen.addressing import load_element
from hal.codegen.expressions import BOOL, FLOAT, Expression, Opcode, select, to_expression
from hal.codegen.kernels.kernel import KernelBody
from hal.codegen.symbolic import multiply_sizes, require_static
from hal.codegen.views import View
from hal.ops.sizes import Size


class Attention(KernelBody):
    """`softmax(scores) @ value`, without storing the scores. All arithmetic is float32.

    `query` is [batch, key head, query, group, head size], where a group is the query heads that
    share a key head. `key` and `value` are [batch, key head, key, size]. `mask` is a bias, or True
    where a key is visible, and is [batch, key head, query, group, key]. With a `causal_offset`,
    query i sees the keys up to i + `causal_offset`. A query that sees no key yields zeros.

    The position of a result is (batch, query, key head, group, channel).
    """

    kind = "attention"

    def __init__(
        self,
        query: View,
        key: View,
        value: View,
        mask: View | None,
        *,
        scale: float,
        softcap: float,
        causal_offset: Size | None,
    ) -> None:
        self.query, self.key, self.value, self.mask = query, key, value, mask
        self.scale, self.softcap, self.causal_offset = scale, softcap, causal_offset
        self.batch_size, self.key_head_count, self.query_count, self.group_size, _ = query.shape
        self.key_count = key.shape[2]
        head_sizes = require_static((key.shape[3], value.shape[3]), "the size of a head")
        self.head_size, self.value_size = head_sizes
        self.inputs = [query, key, value, *filter(None, [mask])]
        self.iteration_count = self.key_count + self.value_size
        heads = (self.key_head_count, self.group_size)
        self.extents = (self.batch_size, self.query_count, *heads, self.value_size)

    @property
    def work(self) -> Size:
        score_count = multiply_sizes(self.extents[:-1]) * self.key_count
        return super().work + score_count * (self.head_size + self.value_size)

    def compute_score(self, product: Expression, indices: Sequence[Expression]) -> Expression:
        """Return the score for the dot product of a query and a key, or -inf if it is masked.

        `indices` are those of `mask`, and must be in range.
        """
        score = product * self.scale
        if self.softcap > 0:
            score = Opcode.TANH(score / self.softcap) * self.softcap
        if self.mask is not None:
            mask = load_element(self.mask, indices)
            # A large bias must absorb the score before the row's maximum is subtracted.
            score = (
                _exclude_score(score, mask)
                if mask.dtype == BOOL
                else Opcode.OPTIMIZATION_BARRIER(score + mask)
            )
        if self.causal_offset is not None:
            score = _exclude_score(score, indices[4] <= indices[2] + self.causal_offset)
        return score


def _exclude_score(score: Expression, is_visible: Expression) -> Expression:
    """Return `score` where `is_visible`, and -inf elsewhere."""
    return select(is_visible, score, to_expression(-np.inf, FLOAT))
