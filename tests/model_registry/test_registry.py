from hypothesis import given
from hypothesis import strategies as st

from model_registry.classifier import Classifier
from model_registry.family import built_in, find_family
from model_registry.patterns import compress, expand


@given(
    st.sets(
        st.builds(
            "{}.{}.experts.{}.w1".format,
            st.sampled_from(["a", "b2"]),
            st.integers(0, 5),
            st.sampled_from([0, 1, 2, 10, "07"]),
        )
    )
)
def test_patterns_stand_for_exactly_their_names(names):
    assert sorted(expand(compress(names))) == sorted(names)


def test_a_grid_of_names_is_one_pattern():
    assert compress(f"layers.{n}.experts.{e}.w1" for n in (0, 1, 2, 5) for e in range(256)) == [
        "layers.{0-2,5}.experts.{0-255}.w1"
    ]


def test_a_family_is_found_by_type_architecture_or_text_config():
    configs = [
        {"model_type": "mixtral"},
        {"architectures": ["MixtralForCausalLM"]},
        {"text_config": {"model_type": "mixtral"}},
    ]
    assert {find_family(config).name for config in configs} == {"mixtral"} and find_family(
        {"model_type": "novel"}
    ) is None


def test_layers_beyond_the_count_are_mtp_and_vision_reuses_no_text_rule():
    classify = Classifier(built_in("minimax_m3"), [], layer_count=2)
    roles = {
        "language_model.model.layers.1.self_attn.q_proj": "attention",
        "language_model.model.layers.2.self_attn.q_proj": "mtp",
        "vision_tower.vision_model.encoder.layers.1.self_attn.q_proj": "vision",
        "language_model.model.layers.1.self_attn.to_q": "unknown",
    }
    assert {name: classify(name).role for name in roles} == roles
