"""Runs `latent` on a pseudo-terminal, as a person would."""

import contextlib
import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import termios
import time

from harness import PATIENCE_SECONDS, command

PASTE_MODE_ON, PASTE_MODE_OFF = "\x1b[?2004h", "\x1b[?2004l"
PROMPT = re.escape(PASTE_MODE_ON) + "[^\n]*>>> "


class Terminal:
    def __init__(self, process, fd):
        self.process = process
        self.fd = fd
        self.received = b""
        self.position = 0

    def screen(self):
        """All that the program has written."""
        return self.received.decode(errors="replace").replace("\r\n", "\n")

    def receive(self):
        """False once the program has closed the terminal."""
        try:
            self.received += os.read(self.fd, 1 << 16)
        except OSError:
            return False
        return True

    def type(self, keys):
        data = keys.encode()
        while data:
            readable, writable, _ = select.select([self.fd], [self.fd], [], PATIENCE_SECONDS)
            assert self.receive() if readable else writable, self.screen()
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(self.fd, data) :]

    def expect(self, pattern):
        """Returns the output from the previous match up to the end of this one."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (match := re.search(pattern, fresh := self.screen()[self.position :])):
            ready = select.select([self.fd], [], [], max(0, deadline - time.monotonic()))[0]
            assert ready and self.receive(), f"no {pattern!r} in {fresh[-2000:]!r}"
        self.position += match.end()
        return fresh[: match.end()]

    def enter(self, keys):
        """Types a line and returns what is shown between it and the next prompt."""
        self.type(keys + "\r")
        self.expect(re.escape(PASTE_MODE_OFF))
        return self.expect(PROMPT)

    def wait(self):
        while select.select([self.fd], [], [], PATIENCE_SECONDS)[0] and self.receive():
            pass
        return self.process.wait(PATIENCE_SECONDS)

    def is_as_found(self):
        usual = termios.ICANON | termios.ECHO
        pasting = self.screen().count(PASTE_MODE_ON) > self.screen().count(PASTE_MODE_OFF)
        return termios.tcgetattr(self.fd)[3] & usual == usual and not pasting


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):  # the test runner may have had them ignored
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def on_terminal(*args, home, env=None):
    """`home` takes the history file and downloads."""
    ours, theirs = os.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    os.set_blocking(ours, False)
    places = {"HOME": str(home), "XDG_STATE_HOME": str(home), "XDG_CACHE_HOME": str(home)}
    process = subprocess.Popen(
        command("latent", *args),
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm", "NO_COLOR": "", **places, **(env or {})},
        start_new_session=True,
        preexec_fn=take_terminal,  # noqa: PLW1509
    )
    os.close(theirs)
    try:
        yield Terminal(process, ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
