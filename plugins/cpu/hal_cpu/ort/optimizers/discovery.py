"""Lists the graph optimizers of the installed ONNX Runtime build.

There is no API for that, but a session logs each graph transformer that it applies. It does not
log rewrite rules, which run inside one rule-based transformer per level. That transformer exists
only while one of its rules is enabled. So if it is logged although every known rule is disabled,
it has an unknown rule, and it is listed like any other transformer that is not on the allow list.
"""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from onnx import parser

from hal import BackendError
from hal_cpu.ort.session import DISABLED_OPTIMIZERS_KEY, ort

KNOWN_RULES = frozenset(
    """
    CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion
    DivMulFusion EliminateDropout EliminateIdentity EliminateSlice ExpandElimination FuseReluClip
    GemmSumFusion GemmTransposeFusion LabelEncoderFusion MatMul_BatchNormalization_Fusion
    NoopElimination NotWhereFusion Pad_Fusion PreShapeNodeElimination ReluQuantRewrite
    UnsqueezeElimination
    """.split()  # noqa: SIM905
)
KNOWN_TRANSFORMERS = frozenset(
    """
    AttentionFusion BiasDropoutFusion BiasGeluFusion BiasSkipLayerNormFusion BiasSoftmaxFusion
    CastFloat16Transformer CommonSubexpressionElimination ConstantFolding ConstantSharing
    ConvActivationFusion ConvAddActivationFusion DoubleQDQPairsRemover DynamicQuantizeMatMulFusion
    EmbedLayerNormFusion EnsureUniqueDQForNodeUnit FastGeluFusion FreeDimensionOverrideTransformer
    FuseFp16InitializerToFp32NodeTransformer GatherSliceToSplitFusion GatherToSliceFusion
    GeluFusionL1 GeluFusionL2 GemmActivationFusion GroupQueryAttentionFusion
    GroupQueryAttentionPreNormFusion LayerNormFusionL1 LayerNormFusionL2 MatMulActivationFusion
    MatMulAddFusion MatMulIntegerToFloatFusion MatMulNBitsFusion MatMulScaleFusion
    MatmulTransposeFusion MemcpyTransformer NchwcTransformer NhwcTransformer
    QDQFinalCleanupTransformer QDQPropagationTransformer QDQS8ToU8Transformer
    QDQSelectorActionTransformer QuickGeluFusion RemoveDuplicateCastTransformer ReshapeFusion
    SimplifiedLayerNormFusion SkipLayerNormFusion SliceConcatToSpaceToDepthFusion SwiGluFusion
    TransposeOptimizer TransposeOptimizer_CPUExecutionProvider WeightBiasQuantization WhereDummyDq
    """.split()  # noqa: SIM905
)
PROBED_VERSIONS = ("1.24.4", "1.32.0")
"""Releases in which `probe_transformers` finds only `KNOWN_TRANSFORMERS`. They skip its 0.2 s."""

_PROBE_TIMEOUT_SECONDS = 120
_PROBE_MODEL = (
    '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Abs(x) }'
)
_PROBE_PROGRAM = """
import sys
package_directory, setting, value = sys.argv[1:]
sys.path.insert(0, package_directory)
import onnxruntime
onnxruntime.disable_telemetry_events()
options = onnxruntime.SessionOptions()
options.log_severity_level = 1
options.intra_op_num_threads = 1
options.add_session_config_entry(setting, value)
onnxruntime.InferenceSession(sys.stdin.buffer.read(), options, ["CPUExecutionProvider"])
"""


@cache
def discover_optimizers() -> frozenset[str]:
    """Return names that together disable every optimizer of the installed build."""
    probed = () if ort.__version__ in PROBED_VERSIONS else probe_transformers(KNOWN_RULES)
    return KNOWN_RULES.union(KNOWN_TRANSFORMERS, probed)


def probe_transformers(disabled_rules: frozenset[str]) -> frozenset[str]:
    """Return the transformers that a session applies while `disabled_rules` are disabled.

    The session runs in a subprocess: the log goes to file descriptor 2, which all threads share.
    """
    arguments = (
        str(Path(ort.__file__).parents[1]),
        DISABLED_OPTIMIZERS_KEY,
        ";".join(disabled_rules),
    )
    process = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE_PROGRAM, *arguments],
        input=parser.parse_model(_PROBE_MODEL).SerializeToString(),
        capture_output=True,
        timeout=_PROBE_TIMEOUT_SECONDS,
        check=False,
    )
    log = process.stderr.replace(b"\0", b"").decode(errors="replace")  # UTF-16 on Windows
    names = frozenset(re.findall(r"GraphTransformer (\S+) modified", log))
    if process.returncode or "ConstantFolding" not in names:
        raise BackendError(
            f"cannot list the optimizers of onnxruntime {ort.__version__}: the probe exited with "
            f"status {process.returncode} and logged {log[-200:]!r}"
        )
    return names
