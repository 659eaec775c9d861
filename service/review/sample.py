"""A bounded sample of the states of live prompts that no check flagged. It holds no text."""

from guards.conversation import Shape
from service.review.kept import PackedStates
from service.review.shelf import Shelf, Stored
from service.store import Store


class Sampled(Stored):
    stream: str
    model: str
    shape: Shape
    states: PackedStates


class LiveSample(Shelf[Sampled]):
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
