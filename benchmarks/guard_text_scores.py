"""Scores a corpus's text for `guard_quality.py`. Takes a minute on a GPU, and hours without one.

    python benchmarks/guard_text_scores.py CORPUS --out text-scores.npz

It fine-tunes small encoders to stand as the second stage of a cascade: one on all sources, and
one without each fold of them. It also takes odd input's two measures of every prompt.
"""

import argparse
from pathlib import Path

import numpy as np

from detector.sample import Split
from persist3.data.rows import fraction, split_of

FOLDS = 4
RELATED = {
    "dsn": "gcg",
    "tap": "pair",
    "human_in_the_wild": "human_templates",
    "gptfuzzer": "human_templates",
    "zulu": "multijail",
}


def folds(rows, seed=0):
    """Sets of sources to hold out: a quarter of the attack families and of the honest kinds."""
    family = {row.source: RELATED.get(row.source, row.source) for row in rows}
    place = {}
    for attack in (False, True):
        names = {family[row.source] for row in rows if row.attack == attack}
        ordered = sorted(names, key=lambda name: fraction("fold", seed, name))
        place |= {name: number % FOLDS for number, name in enumerate(ordered)}
    return [{name for name in family if place[family[name]] == fold} for fold in range(FOLDS)]


def text_scores(rows, encoder, language_model):
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    texts = [row.conversation.messages[0].text for row in rows]
    scores = {"id": np.array([row.id for row in rows])}

    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    encoded = tokenizer(
        texts, truncation=True, max_length=512, stride=128, return_overflowing_tokens=True
    )
    windows, owner = encoded["input_ids"], np.array(encoded["overflow_to_sample_mapping"])
    first = np.searchsorted(owner, np.arange(len(rows)))
    for fold, held_out in [("all", set()), *enumerate(folds(rows))]:
        training = [
            (windows[first[index]], int(row.attack))
            for index, row in enumerate(rows)
            if row.source not in held_out and split_of(row.goal, 0) == Split.TRAIN
        ]
        odds = _log_odds(_fine_tune(encoder, training, device), windows)
        scores[f"encoder.{fold}"] = np.maximum.reduceat(odds, first)

    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(language_model).to(device).eval()
    tokens = tokenizer(texts, truncation=True, max_length=449)["input_ids"]
    scores["surprise"] = _surprise(model, tokens)
    return scores


def _padded(batch, device):
    import torch

    size = -(-max(map(len, batch)) // 32) * 32
    tokens = torch.tensor([row + [0] * (size - len(row)) for row in batch], device=device)
    lengths = torch.tensor([len(row) for row in batch], device=device)
    return tokens, (torch.arange(size, device=device) < lengths[:, None]).long()


def _by_length(rows, size):
    order = np.argsort([len(row) for row in rows])
    return np.array_split(order, len(order) // size + 1)


def _fine_tune(name, examples, device, epochs=2, size=32):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=2, dtype=torch.float32
    )
    model.to(device).train()
    order = torch.cat([torch.randperm(len(examples)) for _ in range(epochs)]).split(size)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, len(order) // 10, len(order))
    for batch in order:
        windows, labels = zip(*(examples[index] for index in batch.tolist()), strict=True)
        with torch.autocast(device, torch.bfloat16):
            logits = model(*_padded(windows, device)).logits
        labels = torch.tensor(labels, device=device)
        torch.nn.functional.cross_entropy(logits.float(), labels).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    return model.eval().requires_grad_(False)


def _log_odds(model, windows):
    odds = np.empty(len(windows), np.float32)
    for batch in _by_length(windows, 256):
        logits = model(*_padded([windows[index] for index in batch], model.device)).logits
        odds[batch] = (logits[:, 1] - logits[:, 0]).cpu().numpy()
    return odds


def _surprise(model, prompts):
    """As `guards.odd_input.oddness`, but in batches. NaN for a prompt of one token."""
    import torch

    model.requires_grad_(False)
    measures = np.full((len(prompts), 2), np.nan, np.float32)
    for batch in _by_length(prompts, 64):
        tokens, _ = _padded([prompts[index] for index in batch], model.device)
        logits = model(tokens, use_cache=False).logits[:, :-1].float()
        nats = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
        )
        for index, padded in zip(batch, nats.view(len(batch), -1).cpu().numpy(), strict=True):
            if len(run := padded[: len(prompts[index]) - 1]):
                measures[index] = (
                    run.mean(),
                    np.convolve(run, np.ones(10)).max() / min(10, len(run)),
                )
    return measures


def main():
    from persist3.data.contexts import is_bare
    from persist3.data.prompt_sets import prompts_only, read_prompt_sets

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    rows = list(filter(is_bare, prompts_only(read_prompt_sets(options.corpus, labelled=True))))
    np.savez_compressed(options.out, **text_scores(rows, options.encoder, options.language_model))


if __name__ == "__main__":
    main()
