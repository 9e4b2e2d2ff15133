import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from langgraph_bounded import EvictingCache, cache_policy

from .graphs import answering, one_node


def put(cache, key, value=None, ttl=None, namespace=("n",)):
    cache.set({(namespace, key): (value, ttl)})


def present(cache, keys, namespace=("n",)):
    return "".join(key for _, key in cache.get([(namespace, key) for key in keys]))


def test_the_least_recently_used_goes_first():
    cache = EvictingCache(maxsize=2)
    put(cache, "a"), put(cache, "b"), present(cache, "a"), put(cache, "c")
    assert present(cache, "abc") == "ac"


def test_an_expired_entry_goes_before_a_live_one(advance):
    cache = EvictingCache(maxsize=2)
    put(cache, "a"), put(cache, "b", ttl=60)
    advance(61)
    put(cache, "c")
    assert present(cache, "abc") == "ac"


def test_each_entry_has_its_own_ttl_which_use_does_not_extend(advance):
    cache = EvictingCache()
    put(cache, "a", ttl=60), put(cache, "b", ttl=600), put(cache, "c")
    advance(40)
    assert present(cache, "abc") == "abc"
    advance(40)
    assert (present(cache, "abc"), len(cache)) == ("bc", 2)


def test_values_are_copied_in_and_out():
    cache, value, key = EvictingCache(), {"rows": [(1, 2)]}, (("n",), "a")
    put(cache, "a", value)
    value["rows"].clear()
    cache.get([key])[key]["rows"].clear()
    assert cache.get([key]) == {key: {"rows": [(1, 2)]}}


def test_clearing_and_the_async_methods():
    async def scenario():
        cache, keys = EvictingCache(), [(("a",), "k"), (("a", "b"), "k")]
        await cache.aset(dict.fromkeys(keys, (1, None)))
        await cache.aclear([])
        assert len(cache) == 2
        await cache.aclear([("a",)])
        assert await cache.aget(keys) == {keys[1]: 1}
        await cache.aclear()
        assert len(cache) == 0

    asyncio.run(scenario())


def test_a_graph_can_clear_it_even_when_empty(mode):
    calls = []
    graph = one_node(mode.node(answering(calls)), policy=cache_policy("question"), cache=EvictingCache())
    for _ in range(2):
        graph.clear_cache()
        mode.invoke(graph, {"question": "a"}), mode.invoke(graph, {"question": "a"})
    assert calls == ["a", "a"]


def test_many_threads_at_once():
    cache = EvictingCache(maxsize=8)

    def work(worker):
        for number in range(1000):
            key = str(number * worker % 31)
            put(cache, key, key, ttl=number % 2 * 1e-4 or None)
            assert cache.get([(("n",), key)]) in ({}, {(("n",), key): key})
            assert len(cache) <= 8
            if number % 50 == 0:
                cache.clear([("n",)])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(1, 9)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (None, TypeError), (1.5, TypeError), (True, TypeError)])
def test_bad_sizes(size, error):
    with pytest.raises(error, match="maxsize"):
        EvictingCache(maxsize=size)
