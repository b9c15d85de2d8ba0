"""Tiny random models, with a real byte-level tokenizer."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

BOS, EOS = 0, 1
TOKENIZER_SIZE = 320
VOCAB_SIZE = TOKENIZER_SIZE + 64  # Spare output rows, as Qwen has.
# Like Llama's, the template writes the start token that the tokenizer also adds.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if thinking is defined %}{{ thinking }}{% endif %}{% endif %}"
)
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
CORPUS = (
    "What is the sum? The answer is twelve. A boat with rowers covers miles of the river in hours. "
    "user assistant: Lima\n\nLima\n\n"
)


def build_tokenizer(chat_template):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=["<s>", "</s>", "<|end|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def build_encoder(folder, architecture, **overrides):
    tokenizer = build_tokenizer(None)
    tokenizer.add_special_tokens({"pad_token": "<|end|>", "mask_token": "<mask>"})
    ends = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    common = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 131, "initializer_range": 0.1, "pad_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **(sizes | common | overrides))
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


def build_model(folder, architecture, generation=None, chat_template=CHAT_TEMPLATE, head="CausalLM", **overrides):
    if "bert" in architecture:
        return build_encoder(folder, architecture, **overrides)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    if architecture not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 192, "num_key_value_heads": 1, "head_dim": 64}
    common = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 512, "initializer_range": 0.1}
    tokens = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **(sizes | common | tokens | overrides))
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
    build_tokenizer(chat_template).save_pretrained(folder)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS, **generation}))
    return folder
