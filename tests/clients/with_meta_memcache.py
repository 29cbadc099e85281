"""Uses the server on the given port through a meta-protocol client."""

import sys

from meta_memcache import (
    CacheClient,
    Key,
    LeasePolicy,
    RecachePolicy,
    ServerAddress,
    SetMode,
    StalePolicy,
    connection_pool_factory_builder,
)

cache = CacheClient.cache_client_from_servers(
    servers=[ServerAddress(host="127.0.0.1", port=int(sys.argv[1]))],
    connection_pool_factory_fn=connection_pool_factory_builder(connection_timeout=60, recv_timeout=60),
)

for key, value in [("text", "a"), ("number", 5), (Key("with spaces and é"), {"id": 1})]:
    assert cache.set(key, value, ttl=100)
    assert cache.get(key) == value
assert cache.multi_get(["text", "absent"]) == {Key("text"): "a", Key("absent"): None}
assert not cache.set("text", "b", ttl=100, set_mode=SetMode.ADD)
assert cache.delta_and_get("number", -2) == 3
assert cache.delta_initialize_and_get("counter", 1, initial_value=7, initial_ttl=100) == 7

_, token = cache.get_cas("text")
assert cache.set("text", "b", ttl=100, cas_token=token)
assert not cache.set("text", "c", ttl=100, cas_token=token)

# The winner of a lease sees a miss, and a delete spoils its fill.
value, token = cache.get_or_lease_cas("leased", lease_policy=LeasePolicy())
assert value is None
assert cache.delete("leased")
assert not cache.set("leased", "old", ttl=100, cas_token=token)

# One reader of an outdated value is told to refresh it, and the next is served.
assert cache.delete("text", stale_policy=StalePolicy(mark_stale_on_deletion_ttl=30))
assert [cache.get("text", recache_policy=RecachePolicy(ttl=5)) for _ in range(2)] == [None, "b"]
