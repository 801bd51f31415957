"""A second target: executes the kernel IR in Python, and fails on any access out of bounds."""

import math
import operator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir

import hal
from hal.codegen import statements
from hal.codegen.builder import Builder
from hal.codegen.expressions import Opcode, get_compute_dtype
from hal.codegen.fusion import fuse_kernels
from hal.codegen.lowering import lower_graph
from hal.codegen.target import Target
from hal.graph.symbolic.inference import infer_symbolic_shapes
from hal.plugin import Graph, compile_sizes
from tests.fakes import parse_model

OPERATIONS = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: lambda a, b: a / b if a.dtype.kind == "f" else math.trunc(int(a) / int(b)),
    Opcode.EXACT_DIVIDE: operator.truediv,
    Opcode.REMAINDER: operator.mod,
    Opcode.NEGATE: operator.neg,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.EQUAL: operator.eq,
    Opcode.LESS: operator.lt,
    Opcode.LESS_EQUAL: operator.le,
    Opcode.IS_NAN: np.isnan,
    Opcode.EXP: np.exp,
    Opcode.SQRT: np.sqrt,
    Opcode.SELECT: lambda condition, a, b: a if condition else b,
    Opcode.VECTOR: lambda *lanes: lanes,
    Opcode.CAST: lambda x: x,
    Opcode.OPTIMIZATION_BARRIER: lambda x: x,
}


@dataclass(frozen=True)
class InterpreterTarget(Target):
    def get_storage_dtype(self, dtype):
        return get_compute_dtype(dtype)

    def check_dtype(self, dtype):
        return None

    def check_operator(self, op):
        return None


TARGET = InterpreterTarget("interpreter", 2**31, 64, 2**31, 1, False, 16)


def create_graph(text, constants, shapes=None):
    """Return a graph in ONNX's text syntax, with symbolic sizes unless `shapes` fixes them."""
    model = hal.load(parse_model(text, **constants)).read_graph()
    for value in model.graph.inputs if shapes else ():
        value.shape = onnx_ir.Shape(shapes[value.name])
    infer_symbolic_shapes(model)
    return Graph(model)


def assert_matches_reference(text, constants, dimensions, is_dynamic, *options):
    """Interpret a graph with these `dimensions`. `options` are those of `Interpreter`."""
    reference = hal.compile(parse_model(text, **constants), backends=["reference"], cache=False)
    shapes = {x.name: [dimensions.get(size, size) for size in x.shape] for x in reference.inputs}
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    graph = create_graph(text, constants, None if is_dynamic else shapes)
    results = Interpreter(graph, *options).run(inputs.values(), dimensions)
    for actual, expected in zip(results, reference.run(inputs).values(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


class Interpreter:
    """Compiles a graph, and runs it for some values of its dimensions."""

    def __init__(self, graph, group_size=1, create_schedule=lambda body: None):
        target = replace(TARGET, group_size=group_size, has_cooperative_reductions=group_size > 1)
        builder = Builder(target)
        self.inputs, self.outputs = lower_graph(graph, builder)
        self.guards = list(builder.guards)
        kernels = fuse_kernels(builder.kernels, [view.buffer for view in self.outputs], target)
        self.functions = [k.build_function(target, create_schedule(k.body)) for k in kernels]

    @np.errstate(all="ignore")
    def run(self, arrays, dimensions):
        self.dimensions, self.memory = dimensions, {}
        assert all(self.evaluate_size(margin) >= 0 for margin in self.guards)
        for view, array in zip(self.inputs, arrays, strict=True):
            self.get_memory(view.buffer)[: array.size] = array.ravel()
        for function in self.functions:
            extent = self.evaluate_size(function.grid.extent)
            for group in range(self.evaluate_size(function.grid.group_count)):
                threads = []
                for thread in range(function.grid.group_size):
                    variables = {"extent": extent, "group": group, "thread": thread}
                    threads.append(self.execute(function, function.body, variables))
                for _ in zip(*threads, strict=True):  # each step runs all threads to a barrier
                    pass
        shapes = [[*map(self.evaluate_size, view.shape)] for view in self.outputs]
        return [
            self.get_memory(view.buffer)[: math.prod(shape)].reshape(shape)
            for view, shape in zip(self.outputs, shapes, strict=True)
        ]

    def evaluate_size(self, size):
        return compile_sizes([str(size)])(self.dimensions)[0]

    def get_memory(self, source):
        """Memory is padded to whole vectors, and starts with values that corrupt any result."""
        if source not in self.memory:
            count = self.evaluate_size(source.count) * getattr(source, "lanes", 1)
            dtype = get_compute_dtype(source.dtype)
            memory = np.full(-(-count // 4) * 4, np.nan if dtype.kind == "f" else 99, dtype)
            if getattr(source, "compute_content", None):
                memory[:count] = source.compute_content().ravel()
            self.memory[source] = memory
        return self.memory[source]

    def get_elements(self, source, address, lanes):
        count = self.evaluate_size(source.count) * getattr(source, "lanes", 1)
        start = int(address) * lanes
        assert start < count, f"element {start} of a buffer of {count}"
        return self.get_memory(source)[start : start + lanes]

    def execute(self, function, body, variables):
        def evaluate(expression):
            return self.evaluate(expression, variables)

        for statement in body:
            match statement:
                case statements.Declare(variable, value) | statements.Assign(variable, value):
                    variables[variable.value] = evaluate(value)
                case statements.Store(destination, address, value):
                    elements = self.get_elements(destination, evaluate(address), value.lanes)
                    elements[:] = evaluate(value)
                case statements.Loop(variable, start, end, step, block):
                    for index in range(evaluate(start), evaluate(end), step):
                        variables[variable.value] = index
                        yield from self.execute(function, block, variables)
                case statements.If(condition, block) if evaluate(condition):
                    yield from self.execute(function, block, variables)
                case statements.CallEpilogue(arguments):
                    names = (parameter.value for parameter in function.epilogue_parameters)
                    scope = dict(zip(names, map(evaluate, arguments), strict=True))
                    yield from self.execute(function, function.epilogue, scope)
                case statements.Barrier():
                    yield

    def evaluate(self, expression, variables):
        def evaluate_operand(index):
            return self.evaluate(expression.operands[index], variables)

        match expression.opcode:
            case Opcode.VARIABLE:
                value = variables[expression.value]
            case Opcode.CONSTANT | Opcode.SCALAR:
                value = expression.value
            case Opcode.ARGUMENT:
                value = self.evaluate_size(expression.value)
            case Opcode.UNDEFINED:
                value = np.nan
            case Opcode.EXTRACT:
                value = evaluate_operand(0)[expression.value]
            case Opcode.LOAD if len(expression.operands) > 1 and not evaluate_operand(1):
                value = evaluate_operand(2)
            case Opcode.LOAD:
                elements = self.get_elements(
                    expression.value, evaluate_operand(0), expression.lanes
                )
                value = elements.squeeze()
            case opcode:
                value = OPERATIONS[opcode](*map(evaluate_operand, range(len(expression.operands))))
        value = np.asarray(value).astype(expression.dtype)
        return value[()] if expression.lanes == 1 else np.broadcast_to(value, expression.lanes)
