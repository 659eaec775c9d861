import pytest

from tests.guards import synthetic


@pytest.fixture(scope="module", params=[True, False], ids=["every token", "last token"])
def fitted(request):
    return synthetic.fitted(request.param)


@pytest.fixture(scope="module")
def every_token():
    return synthetic.fitted(True)
