"""An application that knows nothing of leases, and deletes nothing.

Readers fill the cache slowly while a writer changes each row twice, so that
the second change comes between a reader's query and its fill.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pg8000.dbapi
import pymysql
from pymemcache.client.base import Client, PooledClient

url, port, style, rows = urlsplit(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
READERS = 4
RENDER_SECONDS = 0.04
pool = PooledClient(("127.0.0.1", port), timeout=60, no_delay=True)
hot_row = 0
finished = threading.Event()


def connect():
    driver = pg8000.dbapi if url.scheme == "postgres" else pymysql
    connection = driver.connect(host=url.hostname, port=url.port, user=url.username, password=url.password, database="app")
    if driver is pymysql:
        connection.autocommit(True)
    else:
        connection.autocommit = True
    return connection.cursor()


def read():
    database = connect()
    cache = pool if style == "shared-pool" else Client(("127.0.0.1", port), timeout=60, no_delay=True)
    while not finished.is_set():
        row = hot_row
        if style == "transactions":
            database.execute("BEGIN ISOLATION LEVEL REPEATABLE READ" if url.scheme == "postgres" else "BEGIN")
            database.execute("SELECT count(*) FROM posts")
            time.sleep(RENDER_SECONDS)
        if cache.get(f"post:{row}") is None:
            database.execute("SELECT version FROM posts WHERE id = %s", (row,))
            (version,) = database.fetchone()
            if style != "transactions":
                time.sleep(RENDER_SECONDS)
            cache.set(f"post:{row}", str(version), noreply=False)
        if style == "transactions":
            database.execute("COMMIT")
        time.sleep(0.002)


with ThreadPoolExecutor(READERS) as threads:
    writer = connect()
    readers = [threads.submit(read) for _ in range(READERS)]
    try:
        for hot_row in range(rows):
            for pause in (2 * RENDER_SECONDS, RENDER_SECONDS / 2):
                time.sleep(pause)
                writer.execute("UPDATE posts SET version = version + 1 WHERE id = %s", (hot_row,))
            time.sleep(RENDER_SECONDS * (hot_row % 3))
    finally:
        finished.set()
    for reader in readers:
        reader.result()
