"""Everything fitted for one model, in one safetensors file with a JSON header."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from detector.base import Part
from detector.heads.heads import PART as HEADS
from detector.heads.heads import Heads
from detector.states import States, Taps
from guards.conversation import Shape
from guards.hidden.fitting import part_name
from service.errors import SetupError
from service.files import write_atomically

FORMAT = 2  # which has heads. One in format 1 opens as it is, and keeps its format and its id
SHIPPED = Path(__file__).parent.with_name("default.bundle")
BY_POLICY = (HEADS, part_name("mtk"))  # a policy's own is stored as PART.POLICY
AS_CALIBRATED = "as_calibrated"  # in `Manifest.measured`, the figures before any enrolment
BackendName = Literal["local", "vllm", "pooling"]


class Source(BaseModel):
    name: str
    kind: Literal["attack", "benign"]
    rows: int


class Manifest(BaseModel):
    model: str
    backend: BackendName
    depth: int
    width: int
    layers: tuple[int, ...]  # all that any part reads
    sources: list[Source]
    measured: dict[str, Any] = {}  # error rates on test rows, as `calibrate` printed them
    recipe: dict[str, Any] = {}  # the options it was calibrated with


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    reference: States  # of `service.models.reference.PROMPTS`, to recognise the model by
    # For each calibrated shape: the heads, the detectors and the other fitted guards.
    parts: dict[Shape, dict[str, Part]]
    format: int = FORMAT

    @cached_property
    def id(self) -> str:
        """A hash of the content: the same fit has the same id on every replica."""
        return _digest(self._arrays())[:16]

    @cached_property
    def token_heads(self) -> Heads | None:
        """Its heads, if they read every token. Then `parts["chat"]` serves every shape."""
        part = self.parts["chat"].get(HEADS)
        return Heads.load(part) if part and part.meta["every_token"] else None

    @property
    def taps(self) -> Taps:
        return Taps(self.manifest.layers, self.token_heads)

    def for_policy(self, policy: str) -> Bundle:
        """With the parts that were taught this policy's honest examples, if there are any."""
        if not any(f"{HEADS}.{policy}" in parts for parts in self.parts.values()):
            return self
        parts = {
            shape: own | {n: own[f"{n}.{policy}"] for n in BY_POLICY if f"{n}.{policy}" in own}
            for shape, own in self.parts.items()
        }
        return replace(self, parts=parts)

    def to_bytes(self) -> bytes:
        arrays = self._arrays()
        checksum = np.frombuffer(_digest(arrays).encode(), np.uint8)
        return safetensors.numpy.save({**arrays, "checksum": checksum})

    def save(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    @classmethod
    def load(cls, path: Path) -> Bundle:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise SetupError(f"Cannot read the bundle {path}: {error.strerror}.") from error
        return cls.from_bytes(data, str(path))

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Bundle:
        try:
            arrays = safetensors.numpy.load(data)
            if arrays.pop("checksum").tobytes() != _digest(arrays).encode():
                raise ValueError("its checksum is wrong")
            header = orjson.loads(arrays.pop("header").tobytes())
            if not 1 <= header["format"] <= FORMAT:
                raise SetupError(
                    f"The bundle {name} has format {header['format']}, and this release reads "
                    f"formats up to {FORMAT}. Upgrade persist3."
                )
            manifest = Manifest.model_validate(header["manifest"])
            parts = {
                shape: {
                    part: Part(meta, _under(arrays, f"{shape}/{part}/"))
                    for part, meta in metas.items()
                }
                for shape, metas in header["parts"].items()
            }
            return cls(
                manifest, States(manifest.layers, arrays["reference"]), parts, header["format"]
            )
        except (safetensors.SafetensorError, ValidationError, *_MALFORMED) as error:
            raise SetupError(
                f"{name} is cut short, damaged or not a bundle ({error}). "
                "Restore it, or make a new one with `persist3 calibrate`."
            ) from error

    def _arrays(self) -> dict[str, NDArray[Any]]:
        header = {
            "format": self.format,
            "manifest": self.manifest.model_dump(mode="json"),
            "parts": {
                shape: {name: part.meta for name, part in parts.items()}
                for shape, parts in self.parts.items()
            },
        }
        text = orjson.dumps(header, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)
        reference = self.reference.pick(self.manifest.layers)
        arrays: dict[str, NDArray[Any]] = {
            "header": np.frombuffer(text, np.uint8),
            "reference": States.from_floats(self.manifest.layers, reference).bits[:],
        }
        for shape, parts in self.parts.items():
            for name, part in parts.items():
                arrays |= {f"{shape}/{name}/{key}": array for key, array in part.arrays.items()}
        return {key: np.asarray(array, order="C") for key, array in arrays.items()}


_MALFORMED = (ValueError, KeyError, TypeError, AttributeError)


def _under(arrays: dict[str, NDArray[Any]], prefix: str) -> dict[str, NDArray[Any]]:
    return {key[len(prefix) :]: array for key, array in arrays.items() if key.startswith(prefix)}


def _digest(arrays: dict[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
