"""A bounded sample of the states of live prompts that no check flagged. It holds no text."""

import numpy as np
from pydantic import BaseModel

from detector.states import States
from guards.conversation import Shape
from service.review.collection import Collection, Stored
from service.store import Store


class PackedStates(BaseModel):
    model_config = Stored.model_config

    layers: tuple[int, ...]
    bits: bytes

    @classmethod
    def of(cls, states: States) -> PackedStates:
        row = 0 if states.chosen is None else states.chosen[0]
        return cls(layers=states.layers, bits=states.bits[row].tobytes())

    def unpack(self) -> States:
        bits = np.frombuffer(self.bits, np.uint16)
        return States(self.layers, bits.reshape(1, len(self.layers), -1))


class Sampled(Stored):
    stream: str
    model: str
    shape: Shape
    states: PackedStates


class LiveSample(Collection[Sampled]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, "sample", Sampled)

    async def read(self, model: str) -> list[Sampled]:
        return [entry async for entry in self.walk(step=20) if entry.model == model]

    async def offer(self, entry: Sampled, per_stream: int) -> bool:
        """Each stream has so many places, which holds its cap whatever other workers do."""
        taken = set(await self.under(entry.stream))
        places = (f"{entry.stream}.{place}" for place in range(per_stream))
        if free := next((place for place in places if place not in taken), None):
            await self.put(entry.model_copy(update={"id": free}))
        return free is not None

    async def forget(self, stream_id: str) -> None:
        await self.delete(await self.under(stream_id))
