"""Uses the server on the given port as an application would."""

import sys

from pymemcache import serde
from pymemcache.client.base import Client

client = Client(("127.0.0.1", int(sys.argv[1])), serde=serde.pickle_serde, timeout=60)
assert client.version() == b"1.6.45"

# By default, pymemcache asks for no reply to a write.
users = {f"user:{number}": {"id": number} for number in range(500)}
client.set_many(users)
assert client.get_many([*users, "absent"]) == users
client.delete("user:1")
assert client.get("user:1") is None

assert client.add("visits", 1, noreply=False)
assert not client.add("visits", 5, noreply=False)
assert client.incr("visits", 9) == 10
assert client.decr("visits", 1) == 9
assert client.get("visits") == 9

_, token = client.gets("user:2")
assert client.cas("user:2", "new", token)
assert not client.cas("user:2", "newer", token)
assert client.touch("user:2", 100, noreply=False)

large = bytes(range(256)) * 4000
client.set("large", large)
assert client.get("large") == large

assert client.stats()[b"cmd_set"] >= 501
client.flush_all()
assert client.get("large") is None
