"""Renders a function of the kernel IR as a WGSL shader."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from hal.codegen.expressions import BOOL, FLOAT, INT, UINT, Expression, Opcode, to_expression
from hal.codegen.statements import (
    Assign,
    Barrier,
    CallEpilogue,
    Declare,
    Function,
    If,
    LocalArray,
    Loop,
    Statement,
    Store,
)
from hal.codegen.views import Buffer
from hal.plugin import Size
from hal_gpu.compiler.legalization import WgslTarget
from hal_gpu.target import DType

_LAUNCH = "struct Launch {{ extent: u32, first_group: u32, zero: u32, words: array<vec4u, {}> }}"
_ENTRY_POINT = """\
@compute @workgroup_size({})
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32)"""
_MAX_CONSTANT_WORDS = 60
"""Further constants are literals, so that `launch` fits in 256 bytes if all sizes are static."""

_INFIX_OPERATORS = {
    Opcode.ADD: "+",
    Opcode.SUBTRACT: "-",
    Opcode.MULTIPLY: "*",
    Opcode.DIVIDE: "/",
    Opcode.REMAINDER: "%",
    Opcode.AND: "&",
    Opcode.OR: "|",
    Opcode.XOR: "^",
    Opcode.SHIFT_LEFT: "<<",
    Opcode.SHIFT_RIGHT: ">>",
    Opcode.EQUAL: "==",
    Opcode.NOT_EQUAL: "!=",
    Opcode.LESS: "<",
    Opcode.LESS_EQUAL: "<=",
}
_FUNCTIONS = {
    Opcode.MIN: "min",
    Opcode.MAX: "max",
    Opcode.ABS: "abs",
    Opcode.ROUND: "round",
    Opcode.FLOOR: "floor",
    Opcode.CEIL: "ceil",
    Opcode.SIGN: "sign",
    Opcode.SQRT: "sqrt",
    Opcode.IS_NAN: "is_nan",
    Opcode.IS_INFINITE: "is_infinite",
    Opcode.OPTIMIZATION_BARRIER: "apply_barrier",
    Opcode.ROUND_TO_FLOAT16: "round_to_float16",
    Opcode.EXACT_DIVIDE: "divide_exactly",
    Opcode.EXACT_SQRT: "compute_sqrt",
}
"""Any other opcode is the function of library.wgsl that has its name: EXP is compute_exp."""


class Shader(NamedTuple):
    """A shader, and what a dispatch must bind to it."""

    source: str
    reads: list[Buffer]
    writes: list[Buffer]
    words: list[Size]
    """The content of `launch.words`."""


def render_shader(function: Function, target: WgslTarget) -> Shader:
    """Render `function`. Binding 0 is the uniform `launch`; `reads` and `writes` follow it."""
    return _Renderer(function, target).render()


class _Renderer:
    def __init__(self, function: Function, target: WgslTarget) -> None:
        self._function, self._target = function, target
        self._reads: dict[tuple[Buffer, int], int] = {}
        """The index of each read-only binding, by buffer and lane count."""
        self._words: dict[Size, int] = {}
        self._size_declarations: dict[str, None] = {}
        self._called_functions: dict[str, None] = {}

    def render(self) -> Shader:
        function, blocks = self._function, []
        if function.epilogue:
            parameters = (
                f"{x.value}: {_render_type(x.dtype)}" for x in function.epilogue_parameters
            )
            signature = f"fn epilogue({', '.join(parameters)})"
            blocks.append(self._render_function(signature, [], function.epilogue))
        prologue = ["let extent = launch.extent;", "let group = launch.first_group + id.x;"]
        signature = _ENTRY_POINT.format(function.grid.group_size)
        blocks.append(self._render_function(signature, prologue, function.body))
        library = _collect_library_functions(self._called_functions, {})
        source = "\n\n".join(["\n".join(self._render_header()), *library.values(), *blocks]) + "\n"
        return Shader(
            source, [buffer for buffer, _ in self._reads], function.outputs, [*self._words]
        )

    def _render_header(self) -> Iterator[str]:
        outputs = self._function.outputs
        buffers = [*(buffer for buffer, _ in self._reads), *outputs]
        if any(self._target.get_element_dtype(buffer) == np.float16 for buffer in buffers):
            yield "enable f16;"
        if self._target.adapter.is_emulated(np.dtype(np.int64)):
            yield "alias i64 = vec2u;"
        yield _LAUNCH.format(-(-max(len(self._words), _MAX_CONSTANT_WORDS) // 4))
        bindings = ["var<uniform> launch: Launch;"]
        bindings += (
            f"var<storage, read> in{index}: array<{self._render_element_type(*key)}>;"
            for key, index in self._reads.items()
        )
        bindings += (
            f"var<storage, read_write> out{index}: array<{self._render_element_type(buffer, 1)}>;"
            for index, buffer in enumerate(outputs)
        )
        yield from (f"@group(0) @binding({n}) {binding}" for n, binding in enumerate(bindings))
        for array in self._function.local_arrays:
            element_type = _render_type(array.dtype, array.lanes)
            yield f"var<workgroup> {array.name}: array<{element_type}, {array.count}>;"

    def _render_element_type(self, buffer: Buffer, lanes: int) -> str:
        dtype = self._target.get_element_dtype(buffer)
        return "u32" if dtype == np.int8 else _render_type(dtype, lanes)

    def _render_function(self, signature: str, prologue: list[str], body: list[Statement]) -> str:
        self._size_declarations = {}
        statements = list(self._render_statements(body))
        return "\n".join(
            _render_block(signature, [*prologue, *self._size_declarations, *statements])
        )

    def _render_statements(self, statements: Sequence[Statement]) -> Iterator[str]:
        render = self._render_unwrapped
        for statement in statements:
            match statement:
                case Declare(variable, value, is_mutable):
                    yield f"{'var' if is_mutable else 'let'} {variable.value} = {render(value)};"
                case Assign(variable, value):
                    yield f"{variable.value} = {render(value)};"
                case Store(LocalArray() as array, address, value):
                    yield f"{array.name}[{render(address)}] = {render(value)};"
                case Store(Buffer() as buffer, address, value):
                    element = f"{self._bind_buffer(buffer, 1)}[{render(address)}]"
                    yield f"{element} = {self._render_stored_value(buffer, value)};"
                case Loop(variable, start, end, step, body):
                    name = variable.value
                    header = f"var {name} = {render(start)}; {name} < {self._render(end)}"
                    header = f"for ({header}; {name} += {step}u)"
                    yield from _render_block(header, self._render_statements(body))
                case If(condition, body):
                    yield from _render_block(
                        f"if {render(condition)}", self._render_statements(body)
                    )
                case CallEpilogue(arguments):
                    yield f"epilogue({', '.join(map(self._render, arguments))});"
                case Barrier():
                    yield "workgroupBarrier();"

    def _render_stored_value(self, buffer: Buffer, value: Expression) -> str:
        if buffer.dtype == np.float16:  # the rounding of a plain conversion is the driver's choice
            value = Opcode.ROUND_TO_FLOAT16(value)
        dtype, text = self._target.get_element_dtype(buffer), self._render_unwrapped(value)
        return text if dtype == value.dtype else f"{_render_type(dtype)}({text})"

    def _bind_buffer(self, buffer: Buffer, lanes: int) -> str:
        if buffer in self._function.outputs:
            return f"out{self._function.outputs.index(buffer)}"
        return f"in{self._reads.setdefault((buffer, lanes), len(self._reads))}"

    def _render_unwrapped(self, expression: Expression) -> str:
        """Render an expression without its outermost parentheses."""
        text = self._render(expression)
        is_wrapped = expression.opcode in _INFIX_OPERATORS and not self._is_emulated(expression)
        return text[1:-1] if is_wrapped else text

    def _is_emulated(self, expression: Expression) -> bool:
        dtype = expression.operands[0].dtype
        return dtype.itemsize == 8 and self._target.adapter.is_emulated(dtype)

    def _render(self, expression: Expression) -> str:
        opcode, dtype, operands = expression.opcode, expression.dtype, expression.operands
        match opcode:
            case Opcode.VARIABLE:
                return str(expression.value)
            case Opcode.CONSTANT:
                literal = self._render_literal(expression.value, dtype)
                return literal if expression.lanes == 1 else f"vec{expression.lanes}({literal})"
            case Opcode.SCALAR:
                return self._render_scalar(expression.value, dtype)
            case Opcode.ARGUMENT:
                word = self._render_word(expression.value)
                return word if dtype == UINT else f"bitcast<i32>({word})"
            case Opcode.LOAD:
                return self._render_load(expression)
            case Opcode.CAST:
                return self._render_cast(operands[0], dtype)
            case Opcode.EXTRACT:
                return f"{self._render(operands[0])}[{expression.value}]"
            case Opcode.VECTOR:
                return self._render_call(_render_type(dtype, expression.lanes), *operands)
            case Opcode.SELECT:
                return self._render_call("select", *reversed(operands))
            case _ if self._is_emulated(expression):
                return self._render_emulated(opcode, operands)
            case Opcode.NEGATE:
                return f"(-{self._render(operands[0])})"
            case Opcode.NOT:
                return f"({'!' if dtype == BOOL else '~'}{self._render(operands[0])})"
            case _ if opcode in _INFIX_OPERATORS:
                left, right = map(self._render, operands)
                return f"({left} {_INFIX_OPERATORS[opcode]} {right})"
        return self._render_call(
            _FUNCTIONS.get(opcode, f"compute_{opcode.name.lower()}"), *operands
        )

    def _render_call(self, name: str, *arguments: Expression) -> str:
        self._called_functions[name] = None
        return f"{name}({', '.join(map(self._render, arguments))})"

    def _render_emulated(self, opcode: Opcode, operands: Sequence[Expression]) -> str:
        if opcode is Opcode.LESS:
            return self._render_call("is_less_int64", *operands)
        if opcode is Opcode.LESS_EQUAL:
            return f"(!{self._render_call('is_less_int64', *reversed(operands))})"
        if opcode is Opcode.EQUAL:
            return "all({} == {})".format(*map(self._render, operands))
        return self._render_call(f"{opcode.name.lower()}_int64", *operands)

    def _render_load(self, expression: Expression) -> str:
        """wgpu makes a read out of bounds safe, so the mask is applied after the read."""
        source, (address, *masking) = expression.value, expression.operands
        if isinstance(source, LocalArray):
            return f"{source.name}[{self._render_unwrapped(address)}]"
        if address.opcode is Opcode.CONSTANT and address.value >= 2**31:
            address = to_expression(0)  # it is masked, and naga rejects some negative indices
        text = f"{self._bind_buffer(source, expression.lanes)}[{self._render_unwrapped(address)}]"
        stored_dtype = self._target.get_element_dtype(source)
        if stored_dtype == np.int8:
            text = f"unpack4xI8({text})"
        elif stored_dtype != expression.dtype:
            text = f"{_render_type(expression.dtype, expression.lanes)}({text})"
        if masking and masking[1].opcode is not Opcode.UNDEFINED:
            return f"select({self._render(masking[1])}, {text}, {self._render(masking[0])})"
        return text

    def _render_cast(self, operand: Expression, dtype: DType) -> str:
        source, is_emulated = operand.dtype, self._target.adapter.is_emulated
        type_name = _render_type(dtype, operand.lanes)
        if is_emulated(dtype) and source in (FLOAT, INT):
            return self._render_call(f"convert_{_render_type(source)}_to_int64", operand)
        if is_emulated(source) and dtype == FLOAT:
            return self._render_call("convert_int64_to_f32", operand)
        text = self._render(operand)
        if is_emulated(dtype):
            return f"vec2u(u32({text}), 0u)"
        if is_emulated(source):
            return f"any({text} != vec2u())" if dtype == BOOL else f"{type_name}({text}.x)"
        if dtype == BOOL:
            return f"((bitcast<u32>({text}) << 1u) != 0u)" if source == FLOAT else f"({text} != 0)"
        if source == BOOL:
            return f"{type_name}(u32({text}))"
        if source != FLOAT and dtype.itemsize == 8:  # naga would extend by the new type's sign
            return f"{type_name}({source.kind}64({text}))"
        return f"{type_name}({text})"

    def _render_word(self, word: Size) -> str:
        """Return a u32 that is a uniform, unless it is a constant for which there is no room."""
        if isinstance(word, int):
            word %= 2**32
            if word not in self._words and len(self._words) >= _MAX_CONSTANT_WORDS:
                return f"{word}u"
        index = self._words.setdefault(word, len(self._words))
        uniform = "launch.words[{}][{}]".format(*divmod(index, 4))
        if isinstance(word, int):
            return uniform
        self._size_declarations[f"let size{index} = {uniform};"] = None
        return f"size{index}"

    def _render_scalar(self, scalar: Any, dtype: DType) -> str:
        """Scales and zero points differ between layers that should still share a shader."""
        if scalar.dtype.name in ("float32", "int8", "uint8"):
            word = int(scalar.astype(dtype).view(np.uint32))
            is_simple = dtype == FLOAT and not word & 0xFFFF  # such as 1, which drivers fold
            if not is_simple:
                return f"bitcast<{_render_type(dtype)}>({self._render_word(word)})"
        return self._render_literal(scalar, dtype)

    def _render_literal(self, value: Any, dtype: DType) -> str:
        if dtype == BOOL:
            return "true" if value else "false"
        if dtype == FLOAT:
            with np.errstate(over="ignore"):
                number = np.float32(value)
            if not np.isfinite(number) or 0 < abs(number) < np.finfo(np.float32).tiny:
                self._called_functions["from_bits"] = None
                return f"from_bits({number.view(np.uint32):#x}u)"
            return f"({number!s}f)" if np.signbit(number) else f"{number!s}f"
        integer = int(value)
        if dtype == UINT:
            return f"{integer}u"
        if self._target.adapter.is_emulated(dtype):
            return "vec2u({1}, {0})".format(*divmod(integer % 2**64, 2**32))
        if abs(integer) >= 2**63:
            return f"bitcast<i64>({integer % 2**64}lu)" if dtype.kind == "i" else f"{integer}lu"
        return f"{_render_type(dtype)}({integer})"


@cache
def _render_type(dtype: DType, lanes: int = 1) -> str:
    scalar = "bool" if dtype == BOOL else f"{dtype.kind}{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"vec{lanes}<{scalar}>"


def _render_block(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in lines), "}"]


def _collect_library_functions(names: Iterable[str], sources: dict[str, str]) -> dict[str, str]:
    """Add to `sources` the library functions among `names`, and those that they call."""
    for name in names:
        if name in _load_library() and name not in sources:
            sources[name] = _load_library()[name]
            _collect_library_functions(re.findall(r"(\w+)\(", sources[name]), sources)
    return sources


@cache
def _load_library() -> dict[str, str]:
    directory, names = files("hal_gpu.compiler"), ("library.wgsl", "int64_emulation.wgsl")
    text = "".join((directory / name).read_text("utf-8") for name in names)
    return {match[1]: match[0] for match in re.finditer(r"^fn (\w+).*?^}", text, re.M | re.S)}
