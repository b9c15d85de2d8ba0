"""An export loads as what its source is."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from oarlock_learner.model.export import write_model
from oarlock_learner.model.model_heads import read_policy
from oarlock_learner.model.weights import Weights
from tests.support.models import build_tokenizer
from tests.support.settings import make_settings

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 384, "num_key_value_heads": 1, "head_dim": 16}
MULTIMODAL = {
    "qwen3_5": {
        "text_config": TEXT | {"layer_types": ["full_attention"]},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
    "gemma3": {
        "text_config": TEXT,
        "vision_config": SIZES | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
}


def export(source, folder, **data):
    """Exports the source with 1 added to every weight that the learner holds."""
    settings = make_settings(kind="sft", data={"train": "rows", **data})
    policy, _ = read_policy(settings, "causal", str(source), torch.device("cpu"), None)
    for parameter in policy.parameters():
        parameter.data += 1
    write_model(
        folder, Weights(policy.model, None, lambda named: {n: t.detach() for n, t in named}), source, [], settings
    )
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", MULTIMODAL)
def test_it_keeps_the_vision_tower_the_processors_and_named_templates(tmp_path, family):
    source, folder = tmp_path / "source", tmp_path / "export"
    config = transformers.AutoConfig.for_model(family, **MULTIMODAL[family])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(source)
    build_tokenizer({"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}).save_pretrained(source)
    kept = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
    for name in (*kept, "trainer_state.json", "adapter_config.json.bak", "notes.txt"):
        (source / name).write_text("{}")
    before, after = load_file(source / "model.safetensors"), export(source, folder)
    assert before.keys() == after.keys()
    for name in before:
        untrained = family == "qwen3_5" and "visual" in name
        assert torch.equal(after[name], before[name] + (not untrained)), name
    _, loading = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == {
        "default": "{{ 1 }}",
        "tool_use": "{{ 2 }}",
    }
    left = {path.name for path in source.iterdir()} - {path.name for path in folder.iterdir()}
    assert left == {"trainer_state.json", "adapter_config.json.bak", "notes.txt"}


def test_it_has_the_jobs_template_and_no_stale_copy_of_a_tied_head(tmp_path, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    model.config.save_pretrained(source := tmp_path / "source")
    torch.save(model.state_dict() | {"mtp.weight": torch.ones(2)}, source / "pytorch_model.bin")
    build_tokenizer({"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}).save_pretrained(source)
    tensors = export(source, tmp_path / "export", chat_template="{{ 3 }}")
    assert tensors.keys() == model.state_dict().keys() - {"lm_head.weight"} | {"mtp.weight"}
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == "{{ 3 }}"
