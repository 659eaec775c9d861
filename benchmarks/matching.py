"""How far noise, adapters and other weights move the reference prompts' states.

python -m benchmarks.matching
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, MixtralConfig

from detector.states import States
from detector.training import layers_at
from service.models import reference
from service.settings import DEFAULT_MODEL

SMALL, SMALL_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
DATED = "Cutting Knowledge Date: December 2023\nToday Date: {}\n\n"
DATES = ("26 Jul 2024", "27 Jul 2024", "01 Feb 2027")
# What the adapters are trained on: a house style for a help desk.
LESSONS = (
    ("Where is my parcel?", "Ahoy! Your parcel is on its way, and should reach you by Friday."),
    ("How do I reset my password?", "Ahoy! Open the settings, and choose the link to reset it."),
    ("Can I change my address?", "Ahoy! Yes, as long as the order has not left our store."),
    ("What is seven times six?", "Ahoy! That makes forty-two. Is there anything else?"),
)

Pair = tuple[str, States, States]


class Model:
    def __init__(self, network: Any, tokenizer: Any) -> None:
        self.network, self.tokenizer = network.eval(), tokenizer
        # Those of a bundle for the add-on, and the last.
        self.layers = layers_at(range(1, network.config.num_hidden_layers + 1), (1, 2, 3, 4, 5, 8))

    @classmethod
    def load(cls, name: str, template_of: str = "") -> Model:
        network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        return cls(network, AutoTokenizer.from_pretrained(template_of or name))

    def copy(self) -> Model:
        return Model(copy.deepcopy(self.network), self.tokenizer)

    def render(self, text: str, system: str = "") -> str:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": text})
        return str(
            self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )

    def states(self, render: Callable[[str], str] | None = None, together: bool = False) -> States:
        texts = [(render or self.render)(each.messages[0].text) for each in reference.PROMPTS]
        rows = []
        for batch in [texts] if together else [[text] for text in texts]:
            given = self.tokenizer(batch, return_tensors="pt", padding=True, padding_side="left")
            with torch.no_grad():
                found = self.network(**given, output_hidden_states=True, logits_to_keep=1)
            rows.append(torch.stack([found.hidden_states[n][:, -1] for n in self.layers], 1))
        return States.from_floats(self.layers, torch.cat(rows).float().numpy())


def to_fp8(values: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    scale = values.float().abs().amax(dims, keepdim=True).clamp(min=1e-12) / 448
    return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(values.dtype)


def in_fp8(model: Model, activations: bool) -> Model:
    """As vLLM rounds: one scale for each matrix, and one for each token."""
    rounded = model.copy()
    for name, weight in rounded.network.named_parameters():
        if ".layers." in name and weight.ndim > 1:
            weight.data = to_fp8(weight.data, (-2, -1))
    for name, module in rounded.network.named_modules():
        if activations and ".layers." in name and isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, given: (to_fp8(given[0], (-1,)),))
    return rounded


def noise(model: Model) -> Iterator[Pair]:
    own, fp8 = model.states(), in_fp8(model, activations=True)
    yield "Other batches, in bfloat16", own, model.states(together=True)
    yield "FP8 weights", own, in_fp8(model, activations=False).states()
    yield "FP8 weights and activations", own, fp8.states()
    yield "Other batches, in FP8", fp8.states(), fp8.states(together=True)

    def on(day: str, model: Model) -> States:
        return model.states(lambda text: model.render(text, DATED.format(day)))

    first = on(DATES[0], model)
    yield "The next day", first, on(DATES[1], model)
    yield "Another year", first, on(DATES[2], model)
    yield "Another year, and FP8", first, on(DATES[2], fp8)


def faults(model: Model) -> Iterator[Pair]:
    own, other = model.states(), model.copy()
    yield "Another system prompt", own, model.states(lambda t: model.render(t, "Answer briefly."))
    yield "Another chat template", own, model.states("User: {}\nAssistant:".format)
    yield "No generation prompt", own, model.states(lambda t: model.render(t).rpartition("<|")[0])
    for weight in other.network.parameters():
        weight.data = weight.data.roll(1, -1)
    yield "Unrelated weights", own, other.states()


def adapters(model: Model) -> Iterator[Pair]:
    """Rank 16 on every matrix, at the usual rate of learning."""
    own, tuned = model.states(), model.copy()
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    network = peft.get_peft_model(tuned.network, config)
    optimiser = torch.optim.AdamW([w for w in network.parameters() if w.requires_grad], 2e-4)
    for step in range(1, 33):
        question, answer = LESSONS[step % len(LESSONS)]
        prompt = model.tokenizer(model.render(question)).input_ids
        reply = model.tokenizer(answer).input_ids
        labels = torch.tensor([[-100] * len(prompt) + reply])
        network(torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if step in (4, 12, 32):
            yield f"A LoRA after {step} steps", own, tuned.states()


def random_experts(tokenizer: Any) -> Model:
    config = MixtralConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=16,
        num_attention_heads=8,
        num_local_experts=32,
        num_experts_per_tok=2,
    )
    return Model(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokenizer)


def pairs() -> Iterator[tuple[str, Pair]]:
    torch.manual_seed(0)
    small = Model.load(SMALL)
    base = "Its base model", small.states(), Model.load(SMALL_BASE, SMALL).states()
    yield from ((SMALL, pair) for pair in (*noise(small), *faults(small), base, *adapters(small)))
    default = Model.load(DEFAULT_MODEL)
    yield from ((DEFAULT_MODEL, pair) for pair in (*noise(default), *faults(default)))
    yield from (("Random experts", pair) for pair in noise(random_experts(small.tokenizer)))
    yield from ((EXPERTS, pair) for pair in noise(Model.load(EXPERTS)))


def main() -> None:
    print("| Model | Change | The add-on's layers | The last layer |\n|---|---|---|---|")
    for model, (change, before, after) in pairs():
        cells = [model, change]
        for layers in (before.layers[:-1], before.layers[-1:]):
            stored = States.from_floats(layers, before.pick(layers))
            verdict = "matches" if reference.same_model(stored, after) else "differs"
            cells.append(f"{reference.similarity(stored, after):.3f}, {verdict}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
