"""What the fourth release pickled still opens and works."""

import pytest
from cached import no_warning, temp  # noqa: F401
from test_stored import unpickled
from test_stored_second import pickled_again


@pytest.fixture(params=["as released", "stored again"])
def stored(request):
    again = pickled_again if request.param == "stored again" else lambda value: value
    return lambda name: again(unpickled(f"294da9b/{name}"))


def test_loaders_from_speed_up(stored):
    plain, vouched = stored("loaders.pkl")
    for loader in (plain, vouched, vouched):
        assert [batch["y"].tolist() for batch in loader] == [[0, 1], [2, 3], [4]]
    assert vouched.dataset._fetch_cache.options == (1e7, None, None, "v1", False)
    assert "5 items" in repr(vouched.dataset)


def test_cached_datasets(stored):
    plain, vouched = stored("cached_datasets.pkl")
    assert (list(plain), list(vouched)) == ([0, 1, 2, 3, 4], [*"01234"])
    assert vouched._fetch_cache.options == (1e7, "train", None, 2, False)
    assert "5 items" in repr(vouched)


def test_a_callback(stored):
    pytest.importorskip("fastai")
    assert stored("callback.pkl")._caches.options == (1e7, None, None, "v1", False)
