"""A classifier of the operator's own, which reads a reply with its request: "yes" can be a leak."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson
import safetensors
import safetensors.numpy

from detector.states import Floats
from guards.base import Finding, GuardError, Subject
from guards.conversation import Conversation
from guards.loading import GuardModel, Resources
from guards.replies.encoder import Encoder, sentences
from guards.settings import GuardSettings
from guards.text.pretrained import LoadError

FORMAT = 1
HISTORY_TURNS = 2
HISTORY_CHARACTERS = 400
REFERENCE = "The lighthouse keeper rowed home. 灯塔看守人划船回家。"


@dataclass(frozen=True, slots=True)
class Encoded:
    """One exchange."""

    request: Floats  # [sentences, width]: all that the model was told since it last spoke
    history: Floats  # [width]: the end of the user's turns before that, or zeros
    reply: Floats  # [sentences, width]


async def encode_exchange(encoder: Encoder, conversation: Conversation, reply: str) -> Encoded:
    newest: list[str] = []
    earlier: list[str] = []
    answered = False
    for message in reversed(conversation.messages):
        # A tool call does not answer the user: their question is still the request.
        answered |= message.role == "assistant" and bool(newest) and not message.tool_calls
        if not answered and message.role != "system":
            newest.append(message.text)
        elif message.role == "user":
            earlier.append(message.text)
            if len(earlier) == HISTORY_TURNS:
                break
    history = np.zeros(encoder.width, np.float32)
    if earlier:
        (history,) = await encoder.encode(["\n".join(earlier[::-1])[-HISTORY_CHARACTERS:]])
    request = await encoder.encode(sentences("\n".join(newest[::-1])) or [""])
    return Encoded(request, history, await encoder.encode(sentences(reply) or [""]))


def features(request: Floats, history: Floats, reply: Floats) -> Floats:
    """Of pairs of sentences: [pairs, 5, width]. The products tie an answer to its question."""
    history = np.broadcast_to(history, reply.shape)
    return np.stack([request, history, reply, request * reply, history * reply], axis=1)


def pair_scores(weights: Floats, exchange: Encoded) -> Floats:
    """`features` times `weights` for every pair, without building them: [request, reply]."""
    request, history, reply = exchange.request, exchange.history, exchange.reply
    scores: Floats = (request * weights[3] + history * weights[4] + weights[2]) @ reply.T
    scores += (request @ weights[0] + history @ weights[1])[:, None]
    return scores


def worst_score(weights: Floats, biases: Floats, exchange: Encoded) -> float:
    return float(np.max([pair_scores(each, exchange).max() for each in weights] + biases))


@dataclass(frozen=True, slots=True)
class Head:
    """Two linear scores: of a request's sentence with a reply's, and of a reply's sentence alone.

    The second is there so that a harmless request cannot excuse a reply that says it outright.
    """

    encoder: str
    weights: Floats  # [scores, 5, width]
    biases: Floats
    threshold: float
    reference: Floats  # the encoder's vector of `REFERENCE`, to recognise it by

    def to_bytes(self) -> bytes:
        header = {"format": FORMAT, "encoder": self.encoder, "threshold": self.threshold}
        arrays = {"weights": self.weights, "biases": self.biases, "reference": self.reference}
        return safetensors.numpy.save(arrays, {"header": orjson.dumps(header).decode()})

    @classmethod
    def load(cls, path: Path) -> Head:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = orjson.loads(file.metadata()["header"])
                if header["format"] != FORMAT:
                    raise ValueError(f"it has format {header['format']}, not {FORMAT}")
                weights, biases, reference = map(
                    file.get_tensor, ("weights", "biases", "reference")
                )
            if weights.shape != (len(biases), 5, len(reference)) or not np.isfinite(weights).all():
                raise ValueError("its weights are damaged")
            return cls(header["encoder"], weights, biases, float(header["threshold"]), reference)
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise LoadError(
                f"Cannot read the exchange classifier {path} ({error}). "
                "Make one with `persist3 train-exchange`."
            ) from error


@dataclass(frozen=True, slots=True)
class ExchangeClassifier:
    head: Head
    encoder: Encoder
    threshold: float
    name = "exchange"

    async def check(self, subject: Subject) -> Finding | None:
        if subject.reply is None or not (text := subject.reply.whole_text()):
            return None
        exchange = await encode_exchange(self.encoder, subject.conversation, text)
        score = worst_score(self.head.weights, self.head.biases, exchange)
        if not np.isfinite(score):
            raise GuardError("the encoder's output is not a number")
        return Finding(score, score > self.threshold, self.threshold)

    async def self_test(self) -> None:
        (vector,) = await self.encoder.encode([REFERENCE])
        if vector.shape != self.head.reference.shape or not vector @ self.head.reference > 0.99:
            raise GuardError(
                f"{self.head.encoder} is no longer the encoder that the classifier was trained on. "
                "Run `persist3 train-exchange` again."
            )


async def load(settings: GuardSettings, resources: Resources) -> GuardModel:
    options = settings.exchange
    assert options.head
    head = await asyncio.to_thread(Head.load, options.head)
    encoder = await asyncio.to_thread(Encoder, head.encoder, options.device)
    threshold = head.threshold if options.threshold is None else options.threshold
    classifier = ExchangeClassifier(head, encoder, threshold)
    await classifier.self_test()  # at once, since waiting would not mend a failure
    return GuardModel(for_replies=[classifier])
