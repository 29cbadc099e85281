"""Replies and broken connections that a real server gives too rarely to wait for."""

import socket
import threading
from dataclasses import replace
from unittest import TestCase, mock

from lookaside import Unconfirmed
from lookaside.look_aside import LookAside
from lookaside.recording import Recording
from lookaside.server import Item, NoLease, Server
from support import PATIENCE

STATS = b"STAT lookaside_version 1\r\nEND\r\n"


class ServerTest(TestCase):
    def server_that_answers(self, *connections):
        """Each connection gives its replies in turn, and closes at the request after those."""
        listener = self.enterContext(socket.create_server(("127.0.0.1", 0)))

        def serve():
            for replies in connections:
                with listener.accept()[0] as stream:
                    for reply in replies:
                        stream.recv(1000)
                        stream.sendall(reply)
                    stream.recv(1000)

        threading.Thread(target=serve, daemon=True).start()
        return Server(f"127.0.0.1:{listener.getsockname()[1]}", PATIENCE, 1)

    def test_an_add_that_may_have_refused_itself_does_not_say_that_another_has_the_key(self):
        server = self.server_that_answers([], [b"STORED\r\n"], [b"NOT_STORED\r\n"] * 2)
        self.assertTrue(server.add("k", Item(b""), 1))
        self.assertRaises(Unconfirmed, server.add, "k", Item(b""), 1)
        self.assertFalse(server.add("k", Item(b""), 1))

    def test_each_reply_to_a_lease_get_is_read_to_its_end_and_no_further(self):
        replies = {
            b"SERVER_ERROR busy\r\n": NoLease.FORBIDDEN,
            b"VALUE k 0 5\r\nEND\r\n\r\nEND\r\n": NoLease.PRESENT,
            b"LVALUE k 1 0 0\r\n\r\nEND\r\n": NoLease.TAKEN,
        }
        server = self.server_that_answers([STATS, *replies])
        self.assertEqual([server.lease("k") for _ in replies], list(replies.values()))

    def test_a_slow_load_that_loses_its_lease_is_reported(self):
        replies = [STATS, b"LVALUE k 7 0 0\r\n\r\nEND\r\n", b"NOT_STORED\r\n"]
        server = self.server_that_answers(replies)
        lease = server.lease("k")
        lease = replace(lease, taken_at=lease.taken_at - 11)
        with mock.patch("lookaside.look_aside.warn") as warn:
            self.assertFalse(LookAside(server, 0).fill(lease, Item(b""), Recording(server), 1))
        self.assertIn("--lease-seconds", warn.call_args.args[0])
