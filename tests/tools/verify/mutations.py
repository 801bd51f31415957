"""Graph mutations that inject bugs into a fake backend."""

import numpy as np
import onnx_ir as ir

from tests.fakes import FakePlugin


def create_buggy_plugin(name, mutate_node, required_node=None):
    """Create a backend that mutates the node `name` if its graph also has `required_node`."""

    def mutate_graph(graph, context):
        nodes = {node.name: node for node in graph.ir.graph}
        if name in nodes and (required_node is None or required_node in nodes):
            mutate_node(nodes[name])

    return FakePlugin(on_compile=mutate_graph)


def set_attribute(name, value):
    return lambda node: node.attributes.add(ir.convenience.convert_attribute(name, value))


def set_op_type(op_type):
    def mutate_node(node):
        node.op_type = op_type
        node.attributes.clear()

    return mutate_node


def replace_constant(index, transform):
    def mutate_node(node):
        tensor = ir.tensor(np.asarray(transform(node.inputs[index].const_value.numpy().copy())))
        value = ir.Value(name="injected", const_value=tensor)
        node.graph.register_initializer(value)
        node.replace_input_with(index, value)

    return mutate_node


def append_ops(*steps):
    """Return a mutation that passes the node's result through more operators."""

    def mutate_node(node):
        result = value = node.outputs[0]
        name, result.name = result.name, "injected"
        uses = list(result.uses())
        for index, (op_type, attrs) in enumerate(steps):
            new_value = ir.Value(name=name if index == len(steps) - 1 else f"injected{index}")
            node.graph.insert_after(
                value.producer(), ir.node(op_type, [value], attrs, outputs=[new_value])
            )
            value = new_value
        for use in uses:
            use.node.replace_input_with(use.idx, value)
        if result.is_graph_output():
            node.graph.outputs[list(node.graph.outputs).index(result)] = value

    return mutate_node


def swap_inputs(node):
    first, second = node.inputs
    node.replace_input_with(0, second)
    node.replace_input_with(1, first)


def corrupt_one_weight(weights):
    weights.flat[5] += 0.5
    return weights
