"""Real caches and routers. tests/server/python.rs runs these tests, and names the binary."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

# Only a failing test waits this long.
PATIENCE = 60
_serials = count(1)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happens"
        time.sleep(0.005)


def at_once(callers, call):
    """The results of that many threads, which start together."""
    barrier = threading.Barrier(callers)

    def run(number):
        barrier.wait()
        return call(number)

    with ThreadPoolExecutor(callers) as threads:
        return list(threads.map(run, range(callers)))


def in_child(call):
    """Runs it after a fork, and returns a function that waits and says whether it gave True."""
    if (pid := os.fork()) == 0:
        try:
            os._exit(0 if call() else 1)
        finally:
            os._exit(2)
    return lambda: os.waitpid(pid, 0)[1] == 0


class Process:
    """A server on a loopback address of its own, which stays free while the server is down."""

    def __init__(self, add_cleanup, *flags, is_memcached=False):
        pid, serial = os.getpid(), next(_serials)
        self.host = f"127.{64 + pid // 256 % 64}.{pid % 256}.{serial}"
        with socket.create_server((self.host, 0)) as free:
            self.port = free.getsockname()[1]
        self.address = f"{self.host}:{self.port}"
        self.directory = tempfile.TemporaryDirectory()
        program = ["memcached"] if is_memcached else [os.environ["LOOKASIDE"], "--no-pin"]
        self._command = [*program, "-u", "root", "-t", "2", "-l", self.host, "-p", str(self.port)]
        self._process = None
        add_cleanup(self.directory.cleanup)
        add_cleanup(self.kill)
        self.start(*flags)

    @classmethod
    def router(cls, add_cleanup, servers, *flags, more_config=""):
        with tempfile.NamedTemporaryFile("w", suffix=".toml", delete=False) as file:
            add_cleanup(os.unlink, file.name)
            file.write(f"pool.default.servers = {[it.address for it in servers]}\n{more_config}")
        own = ["--async-dir=spools", "--server-timeout=60000", "--enable-flush-cmd"]
        return cls(add_cleanup, "--config", file.name, *own, *flags)

    def start(self, *flags):
        with open(os.path.join(self.directory.name, "log"), "w+") as log:
            self._process = subprocess.Popen(
                [*self._command, *flags], cwd=self.directory.name, stderr=log
            )

            def answers():
                if self._process.poll() is not None:
                    log.seek(0)
                    raise AssertionError(log.read())
                try:
                    return self.ask("version").startswith("VERSION")
                except OSError:
                    return False

            wait_until(answers)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def ask(self, command):
        """All that it answers on a new connection."""
        with socket.create_connection((self.host, self.port), PATIENCE) as stream:
            stream.sendall(command.encode() + b"\r\nquit\r\n")
            with stream.makefile("rb") as replies:
                return replies.read().decode(errors="replace").strip()

    def stat(self, name):
        stats = dict(line.split(" ", 2)[1:] for line in self.ask("stats").splitlines()[:-1])
        return int(stats[name])
