import pytest

from service.backends.embedded.model import EmbeddedModel
from tests.support import tiny


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Its folder, and itself under transformers."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny.build(folder)


@pytest.fixture
def load(tiny_model):
    """Loads the tiny model, or another, with an empty cache."""
    loaded = []

    def load(name=tiny_model[0], cache_bytes=2**26):
        loaded.append(EmbeddedModel(str(name), cache_bytes))
        return loaded[-1]

    yield load
    for model in loaded:
        model.scheduler.close()
