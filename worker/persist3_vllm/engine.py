"""In the API process: vLLM's engine, with what the add-on has learnt of it and told it."""

import logging
import uuid
from typing import Any

import torch

from persist3_vllm import __version__, wire
from persist3_vllm.exchange import Exchange, Exchanges
from persist3_vllm.heads import in_bytes
from persist3_vllm.marks import STATES
from persist3_vllm.support import Unsupported
from persist3_vllm.taps import readable_layers, token_layer
from persist3_vllm.vocabulary import vocabulary_of

logger = logging.getLogger("vllm.persist3")

_TRIAL = "The harbour office opens at nine, and the ferry leaves an hour later."
# Neighbouring layers of the residual stream share most of their direction. Blocks' outputs do not.
_LEAST_LIKENESS = 0.3


class Engine:
    info: dict[str, Any]
    exchanges: Exchanges

    def __init__(self, client: Any) -> None:
        self._client = client
        self.heads: dict[str, int] = {}  # how many there are in each set that the workers have

    async def start(self, secret: bytes) -> None:
        import vllm

        client, model = self._client, self._client.model_config
        if "persist3_vllm" not in str(client.vllm_config.parallel_config.worker_cls):
            raise Unsupported("start vLLM with `--worker-cls persist3_vllm.Worker` too.")
        worker, *_ = await client.collective_rpc("persist3_describe")
        depth = model.get_total_num_hidden_layers()
        self.info = worker | {
            "format": wire.FORMAT,
            "addon_version": __version__,
            "vllm_version": vllm.__version__,
            "model": model.model,
            "depth": depth,
            "width": model.get_hidden_size(),
            "dtype": str(model.dtype).removeprefix("torch."),
            "layers": readable_layers(depth),
            "token_layer": token_layer(depth),
        }
        vocabulary = vocabulary_of(client.get_tokenizer(), model.get_vocab_size())
        has_table = not worker["recomputes"]
        self.exchanges = Exchanges(client.output_processor, vocabulary, secret, has_table)
        await self._try_taps()
        await self._try_decoding()
        logger.info(
            "The persist3 add-on scores every token at layer %d, in %.1f MiB of buffers.",
            token_layer(depth),
            worker["buffer_bytes"] / 2**20,
        )
        if not has_table:
            logger.warning(
                "Requests from persist3 will not use the prefix cache, since %s.",
                worker["recomputes"],
            )

    async def add_heads(self, weights: bytes) -> None:
        """They are [width + 1, heads] in float32, with the offsets last."""
        count, rest = divmod(len(weights), 4 * (self.info["width"] + 1))
        if rest or not count:
            raise ValueError(f"These are not the weights of heads of width {self.info['width']}.")
        if (name := wire.heads_id(weights)) not in self.heads:
            await self._client.collective_rpc("persist3_add_heads", args=(name, weights))
            self.heads[name] = count

    async def _try_taps(self) -> None:
        """Run one prompt, so that a set-up that yields no states, or wrong ones, never serves."""
        layers, width = self.info["layers"], self.info["width"]
        found = await self._trial(Exchange(wire.Wanted(layers, STATES, width)), 1)
        states = torch.frombuffer(bytearray(found.states), dtype=self._client.model_config.dtype)
        states = states.view(len(layers), width).float()
        if not states.isfinite().all():
            raise _unusable("did not pass through every tap")
        last = torch.frombuffer(bytearray(found.rows), dtype=torch.int8).view(-1, width)[-1]
        expected = in_bytes(states)[layers.index(self.info["token_layer"])]
        likeness = torch.cosine_similarity(states[:-2], states[1:-1], dim=1)
        if (last.int() - expected).abs().max() > 1 or likeness.mean() < _LEAST_LIKENESS:
            raise _unusable("gave other states than the residual stream's")

    async def _try_decoding(self) -> None:
        """Some kernels write a token without calling the model's blocks."""
        await self.add_heads(weights := bytes(4 * (self.info["width"] + 1)))
        wanted = wire.Wanted(self.info["layers"], wire.heads_id(weights), 4, reply=True)
        frames: list[bytes] = []
        await self._trial(Exchange(wanted, frames.append), 3)
        if any(frames[-1][-4:]):  # these heads score zero
            raise _unusable("got a reply that did not pass through the taps")

    async def _trial(self, exchange: Exchange, tokens: int) -> wire.Prompt:
        from vllm import SamplingParams

        prompt = {"type": "token", "prompt_token_ids": self._client.get_tokenizer().encode(_TRIAL)}
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
        with self.exchanges.open(exchange):
            async for _ in self._client.generate(prompt, params, f"persist3-{uuid.uuid4().hex}"):
                pass
            if not (exchange.settled.done() and exchange.settled.result()):
                raise _unusable("gave no states, and the worker logged why")
        return exchange.prompts[0]


def _unusable(why: str) -> Unsupported:
    return Unsupported(f"a trial prompt {why}. Use persist3's pooling back end for this model.")
