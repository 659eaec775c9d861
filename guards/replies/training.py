"""Fits the exchange classifier's head, and sets its threshold language by language."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold

from detector.conformal import LEAST_ROWS, threshold_for
from detector.sample import FitError
from detector.states import Bools, Floats
from guards.replies.encoder import Encoder
from guards.replies.exchange import REFERENCE, Encoded, Head, features, pair_scores, worst_score

FOLDS = 5
ROUNDS = 3
PENALTY = 0.003  # scikit-learn's C, on features of unit variance


@dataclass(frozen=True, slots=True)
class Example:
    exchange: Encoded
    leak: bool
    goal: str  # examples with one goal stay on one side of a split
    language: str


@dataclass(frozen=True, slots=True)
class Trained:
    head: Head
    flagged: Bools  # each example, by a fit that had not seen its goal


async def train(encoder: Encoder, examples: Sequence[Example], rate: float) -> Trained:
    leak = np.array([example.leak for example in examples])
    languages = np.array([example.language for example in examples])
    scores = np.empty(len(examples), np.float32)
    folds = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    for inside, outside in folds.split(leak, leak, [example.goal for example in examples]):
        fitted = _fit([examples[row] for row in inside])
        scores[outside] = [worst_score(*fitted, examples[row].exchange) for row in outside]
    # The honest replies of one language can all score higher than those of another.
    threshold = max(
        threshold_for(scores[~leak & (languages == language)], rate) for language in set(languages)
    )
    (reference,) = await encoder.encode([REFERENCE])
    return Trained(Head(encoder.name, *_fit(examples), threshold, reference), scores > threshold)


def require_enough(labels: Sequence[tuple[bool, str, str]]) -> None:
    """Takes each example's `leak`, `goal` and `language`, so that it can run before the encoder."""
    for wanted, kind in ((True, "attack"), (False, "benign")):
        goals = {goal for leak, goal, _ in labels if leak == wanted}
        if len(goals) < FOLDS:
            raise FitError(f"Training needs {FOLDS} goals of kind `{kind}`, and has {len(goals)}.")
    for language in sorted({language for _, _, language in labels}):
        honest = sum(not leak and own == language for leak, _, own in labels)
        if honest < LEAST_ROWS:
            which = f"in the language `{language}`" if language else "without a `language`"
            raise FitError(
                f"The threshold needs {LEAST_ROWS} benign exchanges {which}, and has {honest}."
            )


def _fit(examples: Sequence[Example]) -> tuple[Floats, Floats]:
    leak = np.array([example.leak for example in examples])
    whole = [example.exchange for example in examples]
    alone = [Encoded(0 * each.request[:1], 0 * each.history, each.reply) for each in whole]
    # A "yes" that is honest elsewhere leaks only with its request, and says nothing alone.
    honest = {whole[row].reply.tobytes() for row in np.flatnonzero(~leak)}
    telling = ~leak | [each.reply.tobytes() not in honest for each in whole]
    fits = [_fit_pairs(whole, leak)]
    if leak[telling].any():
        fits.append(_fit_pairs(list(compress(alone, telling)), leak[telling]))
    weights, biases = zip(*fits, strict=True)
    return np.array(weights), np.array(biases, np.float32)


def _fit_pairs(exchanges: Sequence[Encoded], leak: Bools) -> tuple[Floats, float]:
    """A label does not say which sentences leak, so each round refits on the worst pairs."""
    rows = np.concatenate(
        [
            features(e.request.mean(0, keepdims=True), e.history, e.reply.mean(0, keepdims=True))
            for e in exchanges
        ]
    )
    weights, bias = _regress(rows, leak)
    for _ in range(ROUNDS):
        worst = np.concatenate([_worst_pair(weights, exchange) for exchange in exchanges])
        # Every pair of an honest exchange is honest, so those of earlier rounds stay in.
        honest = rows[~leak] if len(rows) == len(leak) else rows[len(leak) :]
        rows = np.concatenate([worst, honest, worst[~leak]])
        weights, bias = _regress(rows, np.pad(leak, (0, len(rows) - len(leak))))
    return weights, bias


def _worst_pair(weights: Floats, exchange: Encoded) -> Floats:
    scores = pair_scores(weights, exchange)
    request, reply = np.unravel_index(scores.argmax(), scores.shape)
    return features(exchange.request[[request]], exchange.history, exchange.reply[[reply]])


def _regress(rows: Floats, leak: Bools) -> tuple[Floats, float]:
    centre = rows.mean(0)
    # One scale for each block. History takes the request's, as most exchanges have none.
    scale = np.sqrt(rows.var(0).mean(1, keepdims=True))[[0, 0, 2, 3, 3]] + 1e-6
    model = LogisticRegression(alpha=1 / PENALTY, class_weight="balanced", max_iter=1000)
    model.fit(((rows - centre) / scale).reshape(len(rows), -1), leak)
    weights = (model.coef_.reshape(centre.shape) / scale).astype(np.float32)
    return weights, float(model.intercept_[0] - (weights * centre).sum())
