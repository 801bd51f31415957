"""The inputs, outputs and metadata of a model, which are available without its graph."""

from hal.descriptors import FrozenModel, TensorDesc


class Interface(FrozenModel):
    """All inputs and outputs of a graph. Those in `state`, {output: input}, are hidden."""

    inputs: tuple[TensorDesc, ...]
    outputs: tuple[TensorDesc, ...]
    state: dict[str, str] = {}
    metadata: dict[str, str] = {}

    @property
    def visible_inputs(self) -> list[TensorDesc]:
        """The inputs that the application feeds."""
        return [desc for desc in self.inputs if desc.name not in self.state.values()]

    @property
    def visible_outputs(self) -> list[TensorDesc]:
        """The outputs that the application receives."""
        return [desc for desc in self.outputs if desc.name not in self.state]
