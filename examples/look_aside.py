"""Leases and remote markers in plain commands, through a router of a replica region.

Usage: look_aside.py ROUTER_HOST:PORT MASTER_URL REPLICA_URL
It reads and changes `email` in row 1 of the table `users`, and needs PyMySQL.
"""

import hashlib
import secrets
import socket
import sys
import time
from urllib.parse import unquote, urlsplit

import pymysql

HOT_MISS = 1
MARKER_SECONDS = 3600
# The master may show a commit only after its delete has come from the replica.
TTL_SECONDS = {"replica": 600, "master": 2}


class Cache:
    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        self.stream = socket.create_connection((host, int(port))).makefile("rwb")

    def ask(self, line: str, data: bytes | None = None) -> list[str]:
        self.stream.write(line.encode() + b"\r\n" + (b"" if data is None else data + b"\r\n"))
        self.stream.flush()
        reply = self.stream.readline().decode()
        if "ERROR" in reply.split()[0]:
            raise OSError(reply)
        return reply.split()

    def fetch(self, line: str) -> tuple[list[str], bytes]:
        """The first line of a get's reply, and any value."""
        head = self.ask(line)
        if head == ["END"]:
            return head, b""
        value = self.stream.read(int(head[-1]) + 2)[:-2]
        self.stream.readline()
        return head, value


def marker_of(key: str) -> str:
    return "__marker__:" + hashlib.md5(key.encode()).hexdigest()


def is_marked(cache: Cache, key: str) -> bool:
    words = cache.fetch(f"get {marker_of(key)}")[1].decode().split()
    return any(word[0] == "+" and f"-{word[1:]}" not in words for word in words)


def read_email(cache: Cache, databases: dict[str, pymysql.Connection], user: int) -> str:
    key = f"user:{user}"
    for _ in range(50):
        head, value = cache.fetch(f"lease-get {key}")
        if head[0] == "VALUE":
            return f"{value.decode()} from the cache"
        token = int(head[2])
        if token != HOT_MISS:
            break
        time.sleep(0.01)
    # The lease must come before this look at the marker.
    source = "master" if is_marked(cache, key) else "replica"
    # If the query fails, a value that has already expired gives the lease back.
    value, ttl = b"", -1
    try:
        with databases[source].cursor() as cursor:
            cursor.execute("SELECT email FROM users WHERE id = %s", [user])
            value, ttl = cursor.fetchone()[0].encode(), TTL_SECONDS[source]
    finally:
        if token > HOT_MISS:
            cache.ask(f"lease-set {key} {token} 0 {ttl} {len(value)}", value)
    return f"{value.decode()} from the {source}"


def write_email(cache: Cache, master: pymysql.Connection, user: int, email: str) -> None:
    key, write = f"user:{user}", f"{int(time.time())}.{secrets.token_hex(8)}"
    mark = f"+{write} ".encode()
    cache.ask(f"touch {marker_of(key)} {MARKER_SECONDS}")
    if cache.ask(f"ms {marker_of(key)} {len(mark)} MA N{MARKER_SECONDS}", mark) != ["HD"]:
        raise OSError("there is no room for a marker")
    comment = f"/* invalidate: {key} */ /* unmark: {write} {key} */"
    with master.cursor() as cursor:
        cursor.execute(comment + " UPDATE users SET email = %s WHERE id = %s", [email, user])
    cache.ask(f"delete {key}")


def connect(url: str) -> pymysql.Connection:
    parts = urlsplit(url)
    return pymysql.connect(
        host=parts.hostname,
        port=parts.port or 3306,
        user=parts.username,
        password=unquote(parts.password or ""),
        database=parts.path[1:],
        autocommit=True,
    )


def main(router: str, master: str, replica: str) -> None:
    cache, databases = Cache(router), {"master": connect(master), "replica": connect(replica)}
    print(read_email(cache, databases, 1))
    print(read_email(cache, databases, 1))
    write_email(cache, databases["master"], 1, "ada@example.com")
    print(read_email(cache, databases, 1))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
