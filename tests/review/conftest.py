import pytest

from service.settings import Settings
from service.store import open_store


@pytest.fixture(params=["sqlite", "redis"])
async def store(request, tmp_path):
    url = request.getfixturevalue("redis_url") if request.param == "redis" else None
    store = open_store(Settings(data_dir=tmp_path, redis=url, deadlines={"store": 20}))
    yield store
    await store.close()
