import pytest

from hal import TensorDesc
from hal.runtime.random_inputs import generate_random_inputs


def generate_inputs(**shapes):
    integer_suffixes = ("ids", "mask")
    return generate_random_inputs(
        [
            TensorDesc(
                name=name,
                dtype="int64" if name.endswith(integer_suffixes) else "float32",
                shape=shape,
            )
            for name, shape in shapes.items()
        ]
    )


@pytest.mark.parametrize(
    ("tokens", "cache", "length"),
    [("new", ("b", 3, "past", 8), 32), (1, ("b", "past", 8), 17), (1, (1, 2, 99, 8), 100)],
)
def test_a_decoders_mask_covers_its_cache_and_tokens(tokens, cache, length):
    inputs = generate_inputs(
        attention_mask=("b", "all"),
        encoder_attention_mask=("b", "source"),
        input_ids=("b", tokens),
        past_key=cache,
    )
    assert inputs["attention_mask"].shape == (1, length)
    assert inputs["encoder_attention_mask"].shape == (1, 16)


def test_value_ranges_follow_the_input_names():
    shape = (50, "n")
    inputs = generate_inputs(
        input_ids=shape, attention_mask=shape, token_type_ids=shape, speed=(1,)
    )
    mask = inputs["attention_mask"]
    assert (mask[:, :12].all(), (mask[:, 1:] <= mask[:, :-1]).all(), mask.all()) == (1, 1, 0)
    assert (inputs["input_ids"].max(), inputs["token_type_ids"].max()) == (16, 0)
    assert 0.5 <= inputs["speed"][0] < 1.5


def test_images_and_audio_are_large_enough_for_strided_layers():
    inputs = generate_inputs(pixels=("b", 3, "h", "w"), input_values=("b", "samples"))
    assert [value.shape for value in inputs.values()] == [(1, 3, 224, 224), (1, 16000)]
