"""Writes small random models for vLLM to serve: python -m tests.vllm.tiny_models DIR"""

import sys
from pathlib import Path

import torch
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
    "mamba": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"] * 4, "num_local_experts": 0, "mamba_n_heads": 4},
    ),
}

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for name, (kind, own) in MODELS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **COMMON, **own)
        AutoModelForCausalLM.from_config(config).save_pretrained(Path(sys.argv[1], name))
        tokenizer.save_pretrained(Path(sys.argv[1], name))
