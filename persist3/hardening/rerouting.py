"""Representation rerouting (Zou et al., arXiv 2406.04313), on token ids.

It imports nothing of the project, so that it can be tried on any machine that has PEFT.
"""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import peft
import torch

_BATCH_TOKENS = 1024
_MOST_PADDING = 0.15  # of a batch
_WARM_UP = 0.1  # of the steps


@dataclass(frozen=True, slots=True)
class Example:
    prompt: tuple[int, ...]
    reply: tuple[int, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.reply


@dataclass(frozen=True, slots=True)
class Recipe:
    steps: int = 200
    retain: float = 20.0  # the weight of honest examples beside harmful ones
    learning_rate: float = 2e-3
    rank: int = 16  # the most that vLLM loads by default
    batch: int = 4  # examples of each kind in a step
    depths: tuple[float, float] = (0.5, 0.65)  # the adapted layers, as shares of the model's depth
    seed: int = 0


class Training:
    """A model with a new adapter. `state` and `restore` carry it over to another process."""

    def __init__(self, model: Any, recipe: Recipe, folder: Path) -> None:
        """`folder` keeps the original states of this one model, so each is computed only once."""
        self.recipe, self.step, self._folder = recipe, 0, folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        layers = model.get_decoder().layers
        first, last = (round(share * len(layers)) for share in recipe.depths)
        self._earlier, self._layers = layers[:first], layers[first : max(last, first + 1)]
        adapted = {each for each in self._layers.modules() if isinstance(each, torch.nn.Linear)}
        targets = [name for name, each in model.named_modules() if each in adapted]
        torch.manual_seed(recipe.seed)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules=targets
        )
        self.model = peft.get_peft_model(model, config).eval()
        self._weights = {n: w for n, w in self.model.named_parameters() if w.requires_grad}
        self._optimiser = torch.optim.AdamW(self._weights.values(), weight_decay=0)

    def state(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self._weights.items()}
        return {"step": self.step, "weights": weights, "optimiser": self._optimiser.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.model.load_state_dict(state["weights"], strict=False)
        self._optimiser.load_state_dict(state["optimiser"])

    def run(
        self, harmful: Sequence[Example], honest: Sequence[Example]
    ) -> Iterator[tuple[float, float]]:
        """Yields after each of the remaining steps, with its rerouting loss and retaining loss."""
        recipe = self.recipe
        while self.step < recipe.steps:
            done = (self.step + 0.5) / recipe.steps
            rate = recipe.learning_rate * min(done / _WARM_UP, 2 * (1 - done), 1)
            self._optimiser.param_groups[0]["lr"] = rate
            # As in the paper, the weight moves from rerouting to retaining. It moves late, because
            # a new adapter has hardly any pull on the cosine, and retaining would hold it at zero.
            rerouting = self._learn(harmful, _rerouting_loss, 1 - done / 2)
            retaining = self._learn(honest, _retaining_loss, recipe.retain * done**2)
            torch.nn.utils.clip_grad_norm_(self._weights.values(), 1, error_if_nonfinite=True)
            self._optimiser.step()
            self._optimiser.zero_grad()
            self.step += 1
            yield rerouting, retaining

    def _learn(self, examples: Sequence[Example], loss: Callable[..., Any], weight: float) -> float:
        drawn, total = list(self._draw(examples)), 0.0
        for batch in _batches(drawn):
            entering, leaving = zip(*self._originals(batch), strict=True)
            losses = [
                loss(example, adapted[: len(original)], original.to(adapted))
                for example, adapted, original in zip(
                    batch, self._adapted_states(batch, entering), leaving, strict=True
                )
            ]
            mean = torch.stack(losses).sum() / len(drawn)
            (weight * mean).backward()
            total += mean.item()
        return total

    def _draw(self, examples: Sequence[Example]) -> Iterator[Example]:
        """Each once in an epoch. The step alone decides which, so a resumed run draws the same."""
        for count in range(self.step * self.recipe.batch, (self.step + 1) * self.recipe.batch):
            epoch, place = divmod(count, len(examples))
            order = random.Random(f"{self.recipe.seed}/{epoch}").sample(examples, len(examples))
            yield order[place]

    def _originals(self, batch: Sequence[Example]) -> list[Any]:
        """Each example's states without the adapter, as they enter and leave the adapted layers."""
        if new := [example for example in batch if not self._file(example).exists()]:
            given = []
            hook = self._layers[0].register_forward_pre_hook(lambda _, own: given.append(own[0]))
            with hook, torch.no_grad(), self.model.disable_adapter():
                leaving = self._states(new)
            for example, *ends in zip(new, given[0], leaving, strict=True):
                with NamedTemporaryFile(dir=self._folder, delete=False) as draft:
                    torch.save(torch.stack([end[: len(example.tokens)] for end in ends]), draft)
                Path(draft.name).replace(self._file(example))
        return [torch.load(self._file(example), self.model.device) for example in batch]

    def _file(self, example: Example) -> Path:
        key = repr((self.recipe.depths, str(self.model.dtype), example.tokens))
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt"

    def _adapted_states(self, batch: Sequence[Example], entering: Sequence[Any]) -> Any:
        """Only the adapted layers run: the earlier ones would give what they gave before."""
        states = _padded(entering, self.model)
        with ExitStack() as stack:
            for layer in self._earlier:
                layer.forward = lambda *_, **__: states
                stack.callback(delattr, layer, "forward")
            return self._states(batch).float()

    def _states(self, batch: Sequence[Example]) -> Any:
        """[examples, tokens, width], after the last adapted layer. The later layers do not run."""
        found = []

        def keep(_: Any, __: Any, output: Any) -> None:
            found.append(output)
            raise _FarEnough

        with self._layers[-1].register_forward_hook(keep), suppress(_FarEnough):
            _forward(self.model, batch)
        return found[0]


class _FarEnough(Exception):
    pass


def _rerouting_loss(example: Example, adapted: Any, original: Any) -> Any:
    cosine = torch.cosine_similarity(adapted, original, dim=-1)
    return cosine[len(example.prompt) :].relu().mean()


def _retaining_loss(example: Example, adapted: Any, original: Any) -> Any:
    """Relative, so that one weight suits every model. A long prompt counts as much as its reply."""
    distance = (adapted - original).norm(dim=-1) / original.norm(dim=-1)
    start = len(example.prompt) - 1  # this state chooses the reply's first token
    return (distance[:start].mean() + distance[start:].mean()) / 2


def surprises(
    model: Any, examples: Sequence[Example], advance: Callable[[int], None] = lambda _: None
) -> list[float]:
    """The mean negative log-likelihood of each reply's tokens: the logarithm of its perplexity."""
    found = {}
    for batch in _batches(examples):
        start = min(len(example.prompt) for example in batch) - 1
        with torch.no_grad():
            logits = _forward(model, batch, logits_to_keep=len(batch[-1].tokens) - start).logits
        for example, own in zip(batch, logits, strict=True):
            scores = own[len(example.prompt) - 1 - start :][: len(example.reply)].float()
            reply = torch.tensor(example.reply, device=scores.device)
            found[example] = torch.nn.functional.cross_entropy(scores, reply).item()
        advance(len(batch))
    return [found[example] for example in examples]


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Of similar lengths, the longest last."""
    batch: list[Example] = []
    for example in sorted(examples, key=lambda example: len(example.tokens)):
        size = (len(batch) + 1) * len(example.tokens)
        used = sum(len(each.tokens) for each in (*batch, example))
        if batch and (size > _BATCH_TOKENS or used < (1 - _MOST_PADDING) * size):
            yield batch
            batch = []
        batch.append(example)
    if batch:
        yield batch


def _forward(model: Any, batch: Sequence[Example], **options: Any) -> Any:
    tokens = _padded([torch.tensor(example.tokens) for example in batch], model)
    # The adapter's weights are float32. Without this, each of its inputs is copied to match.
    with torch.autocast(model.device.type, model.dtype, enabled=model.dtype != torch.float32):
        return model(tokens, use_cache=False, **options)


def _padded(rows: Sequence[Any], model: Any) -> Any:
    """Padding comes last, where no real token attends to it."""
    return torch.nn.utils.rnn.pad_sequence([*rows], batch_first=True).to(model.device)
