"""The compiler: operators become tasks, tasks become tiles, and tiles become commands."""

from collections.abc import Sequence

from hal.plugin import CompileContext, Compiler, DeclineError, Graph, Op
from hal_npu_sim.commands import WEIGHTS_FILE
from hal_npu_sim.compiler.emit import emit_stream
from hal_npu_sim.compiler.lowering import FLOAT_REASON, Lowering
from hal_npu_sim.compiler.ops import lower_op
from hal_npu_sim.compiler.ops.layout import get_non_8_bit_reason
from hal_npu_sim.compiler.tiling import count_min_bytes
from hal_npu_sim.hardware import Hardware


def get_unsupported_reason(op: Op, hardware: Hardware) -> str | None:
    """Return the reason to decline `op`, or None.

    It lowers `op` with the same rule as `compile`, so the two cannot disagree.
    """
    lowering = Lowering()
    try:
        lower_op(lowering, op)
    except DeclineError as reason:
        return str(reason)
    required_bytes = max(map(count_min_bytes, lowering.tasks), default=0)
    if required_bytes > hardware.sram_bytes:
        return (
            f"its smallest tile needs {required_bytes:,} bytes, and the SRAM has "
            f"{hardware.sram_bytes:,}; raise the hint sram_kib"
        )
    return get_non_8_bit_reason(op)


def refine_float_reasons(graph: Graph, reasons: Sequence[str | None]) -> list[str | None]:
    """Return `reasons`, one per `graph.ops`, with graph-level detail added to `FLOAT_REASON`."""
    is_quantized = any(node.op_type == "QuantizeLinear" for node in graph.ir.graph)
    quantize_node_names = {
        name for op in graph.ops if op.type == "QuantizeLinear" for name in op.user_names
    }

    def explain_float_op(op: Op) -> str:
        if op.source and quantize_node_names.intersection(op.user_names):
            return f"the NPU has no integer form of {op.source}, so it computes in floating point"
        return FLOAT_REASON if is_quantized else f"{FLOAT_REASON}; `hal quantize` converts a model"

    pairs = zip(graph.ops, reasons, strict=True)
    return [explain_float_op(op) if reason == FLOAT_REASON else reason for op, reason in pairs]


class NpuCompiler(Compiler):
    def compile(self, graph: Graph, context: CompileContext) -> None:
        lowering = Lowering()
        inputs = [lowering.get_tensor(operand) for operand in graph.inputs]
        for op in graph.ops:
            lower_op(lowering, op)
        outputs = lowering.export_outputs(graph.outputs)
        stream, weights = emit_stream(
            lowering, inputs, outputs, context.hints.apply_power_mode(context.options.power)
        )
        stream.save(context.folder)
        (context.folder / WEIGHTS_FILE).write_bytes(weights)
