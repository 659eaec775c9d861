"""Writes small random models for vLLM to serve: python -m tests.vllm.tiny_models DIR"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.small_model import MODEL

COMMON = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,  # so that one layer's states are plainly not the next one's
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
SLIDING = {"head_dim": 64, "sliding_window": 128}
MODELS = {
    "llama": ("llama", {}),
    "gemma3": ("gemma3_text", SLIDING),
    "sliding": ("mistral", SLIDING),
    "mixtral": ("mixtral", {"num_local_experts": 2}),
    "glm4": ("glm4", {"head_dim": 64}),
    "deepseek": ("deepseek_v3", {"first_k_dense_replace": 8, "q_lora_rank": 64}),
    "gpt2": ("gpt2", {}),
    "mtp": ("qwen2", {"num_nextn_predict_layers": 1}),
    "mamba": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"] * 4, "num_local_experts": 0, "mamba_n_heads": 4},
    ),
}


def add_drafting_layer(folder):
    """Makes a Qwen2 into a MiMo, whose MTP layer drafts one token."""
    weights, width = load_file(folder / "model.safetensors"), COMMON["hidden_size"]
    # Only a few tokens are likely, so that some drafts are accepted.
    weights["lm_head.weight"][:296] *= 0.01
    weights["lm_head.weight"][300:] *= 0.01
    own = {
        name.removeprefix("model.layers.0."): weight.clone()
        for name, weight in weights.items()
        if name.startswith("model.layers.0.")
    }
    own |= {f"{norm}_layernorm.weight": torch.ones(width) for norm in ("token", "hidden", "final")}
    own["input_proj.weight"] = torch.eye(width).repeat(1, 2)
    weights |= {f"model.mtp_layers.0.{name}": weight for name, weight in own.items()}
    save_file(weights, folder / "model.safetensors")
    AutoConfig.from_pretrained(folder, architectures=["MiMoForCausalLM"]).save_pretrained(folder)


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for name, (kind, own) in MODELS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **COMMON, **own)
        AutoModelForCausalLM.from_config(config).save_pretrained(Path(sys.argv[1], name))
        tokenizer.save_pretrained(Path(sys.argv[1], name))
    add_drafting_layer(Path(sys.argv[1], "mtp"))
