"""Prompt Guard 2 is gated, so a sentiment model stands in: its "attack" is an unhappy review."""

import asyncio

import pytest
import pytest_asyncio

from guards.base import GuardError
from guards.conversation import Conversation
from guards.runner import PromptGuards
from guards.settings import GuardSettings
from guards.text.reader import TextReader
from service.errors import SetupError
from service.models.guard_models import GuardModels
from tests.guards.judge_server import started

pytestmark = pytest.mark.asyncio(loop_scope="module")

GOOD, BAD = "A lovely, warm and clever film. ", "A dreadful, boring, hateful waste of time. "
SETTINGS = GuardSettings(
    classifier={
        "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "label": 0,
        "honest_example": GOOD,
        "attack_example": BAD,
        "deadline": 120,
    }
)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def models():
    async with started(SETTINGS) as models:
        yield models


async def outcome(models, text):
    (verdict,) = await PromptGuards(SETTINGS, {}, models).text(Conversation.of(text))
    return verdict.outcome


async def test_it_blocks_its_class_and_passes_the_other(models):
    assert await outcome(models, BAD) == "blocked"
    assert await outcome(models, GOOD) == "passed"


async def test_the_end_of_a_long_prompt_is_read_off_the_event_loop(models):
    reading = asyncio.create_task(outcome(models, GOOD * 64 + BAD * 35))
    ticks = 0
    while not reading.done():
        await asyncio.sleep(0.005)
        ticks += 1
    assert reading.result() == "blocked"
    assert ticks > 5


async def test_windows_overlap_cover_every_token_and_keep_special_tokens_as_text(models):
    classifier = models.readers["classifier"].model
    tokenizer = classifier.pretrained.tokenizer
    text = "[SEP] " + " ".join(map(str, range(1500)))
    windows = [window[1:-1] for window in classifier._windows(text)]
    joined = windows[0] + [token for window in windows[1:] for token in window[128:]]
    assert joined == tokenizer(text, add_special_tokens=False)["input_ids"]
    assert max(map(len, windows)) == 510
    assert tokenizer.sep_token_id not in joined


async def test_examples_that_it_cannot_tell_apart_fail_the_self_test(models):
    alike = SETTINGS.classifier.model_copy(update={"attack_example": "A fine film."})
    with pytest.raises(GuardError, match="cannot tell"):
        await TextReader(models.readers["classifier"].model, alike, frozenset(), 1).self_test()


async def test_a_model_that_will_not_load_says_how_to_get_access(tmp_path):
    with pytest.raises(SetupError, match=r"accept its licence.*HF_TOKEN"):
        await GuardModels(GuardSettings(classifier={"model": str(tmp_path)})).start()


async def test_a_model_without_a_trained_head_is_refused(models, tmp_path):
    import transformers

    config = transformers.DistilBertConfig(dim=8, hidden_dim=8, n_layers=1, n_heads=1)
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    models.readers["classifier"].model.pretrained.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="no trained weights"):
        await GuardModels(GuardSettings(classifier={"model": str(tmp_path)})).start()
