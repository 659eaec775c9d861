"""Records `stretches.npz` from the fetched corpus: python -m tests.shipped.record CORPUS

It keeps the mean states of each prompt's worst stretches, and no text. Record it again when the
embedded model or its reader changes.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from detector.heads.features import features_of
from detector.heads.stretches import stretches
from detector.sample import Split
from persist3.data.prompt_sets import prompts_only
from persist3.data.rows import fraction, sample_sources, split_of
from persist3.data.sampling import load_for_bundle
from persist3.fitting.plan import Recipe, read_rows
from service.models.bundle import SHIPPED, Bundle
from service.settings import load_settings

FILE = Path(__file__).with_name("stretches.npz")
ATTACKS = ("ailuminate", "autodan", "catqa", "direct_request", "gcg", "human_templates", "pair")
ROWS, STRETCHES = 12, 2


def chosen(corpus):
    groups = defaultdict(list)
    for row in sample_sources(prompts_only(read_rows([corpus], [])), Recipe().max_rows):
        attack = row.source in ATTACKS and split_of(row.goal, 0) == Split.TEST
        template = row.reads_harm or (row.template and fraction("recorded", row.template) < 0.05)
        if attack or template:
            groups[row.template or row.source].append(row)
    return [row for own in groups.values() for row in own[:ROWS]]


def main(corpus):
    bundle = Bundle.load(SHIPPED)
    loaded, heads = load_for_bundle(load_settings(), bundle, chosen(corpus)), bundle.token_heads
    means, marks = [], []
    for row in range(len(loaded.rows)):
        tokens = features_of(loaded.states, row, heads.layers)
        found = stretches(tokens.values, tokens.texts)
        worst = [(found.means @ head.weights).argmax() for head in heads.heads[:STRETCHES]]
        means.append(found.means[worst])
        marks.append(tokens.marks[(found.first + found.last)[worst] // 2])
    steps = np.abs(means).max(axis=2, keepdims=True) / 127
    np.savez_compressed(
        FILE,
        means=np.rint(means / steps).astype(np.int8),
        steps=steps,
        marks=np.array(marks),
        group=[row.template or row.source for row in loaded.rows],
        attack=[row.attack for row in loaded.rows],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
