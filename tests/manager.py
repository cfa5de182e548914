"""Stands in for systemd around one latentd: its socket, its notifications and its descriptor store. Like systemd, it
never touches the GPU. Standard library only."""

import contextlib
import fcntl
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

CAPACITY = 256
FIRST_FD = 3
PATIENCE_SECONDS = 120


class Manager:
    def __init__(self, folder: Path) -> None:
        self.socket = folder / "socket"
        self.log_path = folder / "log"
        self.store: list[tuple[str, int]] = []
        self.heard: list[str] = []  # the lines that the latest process has sent
        self.pid = 0
        self._changed = threading.Condition()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(str(self.socket))
        self._listener.listen()
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notify.bind(str(folder / "notify"))
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self) -> None:
        while True:
            message, fds, _, _ = socket.recv_fds(self._notify, 4096, 16)
            if not message:
                return
            lines = message.decode().split("\n")
            name = next((line.removeprefix("FDNAME=") for line in lines if line.startswith("FDNAME=")), "stored")
            with self._changed:
                if "FDSTOREREMOVE=1" in lines:
                    self.remove(name)
                for fd in fds:
                    if {"FDSTORE=1", "FDPOLL=0"} <= set(lines) and len(self.store) < CAPACITY:
                        os.set_inheritable(fd, False)
                        self.store.append((name, fd))
                    else:
                        os.close(fd)
                self.heard += lines
                self._changed.notify_all()

    def _send(self, message: bytes) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(message, self._notify.getsockname())

    def remove(self, name: str) -> None:
        for entry in [entry for entry in self.store if entry[0] == name]:
            self.store.remove(entry)
            os.close(entry[1])

    def names(self) -> list[str]:
        return sorted(name for name, _ in self.store)

    def log(self) -> str:
        """Of the latest process."""
        return self.log_path.read_text(errors="replace")

    def start(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Passes the stored descriptors, with the socket in their midst."""
        passed = [*self.store[:1], ("latentd.socket", self._listener.fileno()), *self.store[1:]]
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, FIRST_FD + len(passed)) for _, fd in passed]
        variables = {
            **os.environ,
            "NOTIFY_SOCKET": self._notify.getsockname(),
            "FDSTORE": str(CAPACITY),
            "LISTEN_FDS": str(len(passed)),
            "LISTEN_FDNAMES": ":".join(name for name, _ in passed),
            **(env or {}),
        }
        self.heard = []
        self.pid = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", 'LISTEN_PID=$$ exec "$@"', "sh", *command],
            variables,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 2, self.log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600),
                *((os.POSIX_SPAWN_DUP2, fd, FIRST_FD + i) for i, fd in enumerate(copies)),
            ],
        )
        for fd in copies:
            os.close(fd)

    def _wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self._changed:
            while not self._changed.wait_for(condition, 0.5):
                ended = self.pid and os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended or time.monotonic() > deadline:
                    raise TimeoutError(f"never heard {what}: {self.log()}")

    def wait_for(self, line: str, times: int = 1) -> None:
        self._wait_until(lambda: self.heard.count(line) >= times, line)

    def end(self, number: signal.Signals | None) -> int:
        """Sends the signal, if any, and returns the exit status once the process's last message has been handled."""
        if number:
            os.kill(self.pid, number)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.pid = 0
        self._send(b"ENDED=1")
        self.wait_for("ENDED=1")
        return status

    def empty(self) -> None:
        """What a stop of the unit does."""
        for name in self.names():
            self.remove(name)

    def close(self) -> None:
        if self.pid:
            self.end(signal.SIGKILL)
        self._send(b"")
        self._thread.join()
        self.empty()
        self._notify.close()
        self._listener.close()


@contextlib.contextmanager
def manage(folder: Path) -> Iterator[Manager]:
    manager = Manager(folder)
    try:
        yield manager
    finally:
        manager.close()
