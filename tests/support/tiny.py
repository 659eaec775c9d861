"""Models of real architectures with random weights, small enough to build for each test run."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.invented import DEPTH, WIDTH

TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
UNKNOWN = "\x04"  # has no token, as in SmolLM2
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 4.0,
}
OPTIONS = {
    "llama": {"attention_bias": True, "head_dim": 16},
    "qwen2": {"tie_word_embeddings": True},
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE
    | {
        "layer_types": ["attention"] * DEPTH,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 4,
    },
    "gpt_neox": {},
}


def build(folder, family="llama", template=TEMPLATE):
    """Saves it with a tokenizer of single bytes, and returns it as transformers has it."""
    tokenizer = save_tokenizer(folder, template)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=64,
        num_hidden_layers=DEPTH,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        eos_token_id=tokenizer.eos_token_id,
        **OPTIONS[family],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():  # biases start at zero, and norms at one
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder, template=TEMPLATE):
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters = sorted(set(split.alphabet()) - {split.pre_tokenize_str(UNKNOWN)[0][0]})
    plain = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    plain.pre_tokenizer, plain.decoder = split, decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, bos_token="<|start|>", eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def hidden_states(model, tokens):
    """[tokens, layers from the first, width]"""
    layers = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat(layers[1:]).transpose(0, 1).numpy()
