"""A classifier of the architecture of Prompt Guard 2 86M, which is mDeBERTa-v3-base.

Its weights are random, and cost the same as trained ones.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

WINDOW = 512
_VOCABULARY = 1000  # a look-up costs the same in a larger table

Classify = Callable[[Sequence[int]], None]


def classifiers(folder: Path, threads: int) -> dict[str, Classify]:
    """Each reads tokens in windows that do not overlap, one window at a time."""
    torch.set_num_threads(threads)
    config = DebertaV2Config(
        vocab_size=_VOCABULARY,
        hidden_size=768,
        num_hidden_layers=12,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        position_biased_input=False,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
    )
    model = DebertaV2ForSequenceClassification(config).eval().requires_grad_(False)
    session = _in_int8(model, folder, threads)

    def under_torch(tokens: Sequence[int]) -> None:
        for window in _windows(tokens):
            model(torch.from_numpy(window))

    def under_onnx(tokens: Sequence[int]) -> None:
        for window in _windows(tokens):
            session.run(None, {"tokens": window})

    return {"torch": under_torch, "onnx": under_onnx}


def _windows(tokens: Sequence[int]) -> np.ndarray:
    return np.array(tokens).reshape(-1, 1, WINDOW) % _VOCABULARY


def _in_int8(model: torch.nn.Module, folder: Path, threads: int) -> onnxruntime.InferenceSession:
    wide, narrow = folder / "float32.onnx", folder / "int8.onnx"
    example = torch.ones((1, WINDOW), dtype=torch.int64)
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), wide, input_names=["tokens"], dynamo=False)
        quantize_dynamic(wide, narrow, op_types_to_quantize=["MatMul"])
    logging.disable(logging.NOTSET)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(narrow, options, ["CPUExecutionProvider"])
