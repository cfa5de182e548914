"""A client written from docs/internals/protocol.md alone, with none of ipc/, which is free to break the protocol."""

import contextlib
import mmap
import os
import select
import socket
import struct
import time

from harness import PATIENCE_SECONDS

HELLO = struct.pack("=IHHQ", 0x544E544C, 1, 0, 0)
ACCEPTED, TOO_MANY_CONNECTIONS = 0, 3
DATA = 4096
# Control words, counted in words.
REQUESTS_WRITTEN, REQUESTS_READ, EVENTS_WRITTEN, EVENTS_READ = 0, 64, 128, 192
WAITING = 32
# Numbers of fields.
GENERATE, CANCEL, TOKENIZE, GET_STATUS = 2, 3, 4, 5
PROMPT, TOKENS, FINISH, ERROR, TOKENIZED, STATUS = 2, 3, 4, 5, 6, 7


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def request(request_id, kind, body=b""):
    return b"\x09" + struct.pack("<Q", request_id) + field(kind, body)


def generate(request_id, prompt, max_tokens, top_logprobs=0):
    body = field(1, field(2, prompt)) + field(2, max_tokens) + field(14, 1) + field(16, top_logprobs)
    return request(request_id, GENERATE, body)


def framed(message):
    return struct.pack("=I", len(message)) + message


def dial(daemon):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    # A blocking socket, unlike one with a timeout, waits for room in the listener's queue.
    connection.connect(str(daemon.socket))
    connection.settimeout(PATIENCE_SECONDS)
    return connection


class Client(contextlib.AbstractContextManager):
    """Its methods raise ConnectionError once the daemon has hung up."""

    def __init__(self, daemon):
        self.socket = dial(daemon)
        self.socket.send(HELLO)
        welcome, descriptors, _, _ = socket.recv_fds(self.socket, 256, 1)
        assert welcome[:6] == HELLO[:6]
        verdict, self.size = struct.unpack_from("=II", welcome, 16)
        assert verdict == ACCEPTED
        self.memfd = descriptors[0]
        self.memory = mmap.mmap(self.memfd, DATA + 2 * self.size)
        self.words = memoryview(self.memory).cast("I")  # each is loaded and stored whole
        self.written = self.read = 0
        self.inbox = b""

    def __exit__(self, *_):
        self.socket.close()
        self.words.release()
        self.memory.close()
        os.close(self.memfd)

    def ring(self):
        self.socket.send(b"\0")

    def nap(self, seconds=0.005):
        """Python has no fences, so this side looks again after a while, and rings whether asked to or not."""
        if select.select([self.socket], [], [], seconds)[0] and not self.socket.recv(1):
            raise ConnectionResetError

    def put(self, data):
        """Writes what fits, and returns how much that was."""
        data = data[: self.size - (self.written - self.words[REQUESTS_READ]) % 2**32]
        start = self.written % self.size
        first, second = data[: self.size - start], data[self.size - start :]
        self.memory[DATA + start : DATA + start + len(first)] = first
        self.memory[DATA : DATA + len(second)] = second
        self.written += len(data)
        self.words[REQUESTS_WRITTEN] = self.written % 2**32
        return len(data)

    def write(self, data):
        deadline, data = time.monotonic() + PATIENCE_SECONDS, memoryview(data)
        while data := data[self.put(data) :]:
            assert time.monotonic() < deadline
            self.words[REQUESTS_WRITTEN + WAITING] = 1
            self.ring()
            self.nap()
        self.ring()

    def send(self, message):
        self.write(framed(message))

    def take(self):
        while unread := (self.words[EVENTS_WRITTEN] - self.read) % 2**32:
            start = self.read % self.size
            piece = self.memory[DATA + self.size + start : DATA + self.size + min(start + unread, self.size)]
            self.inbox += piece
            self.read += len(piece)
            self.words[EVENTS_READ] = self.read % 2**32
            self.ring()

    def receive(self):
        """The next event: its request's id, the number of its kind, and all its bytes."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(self.inbox) < 4 or len(self.inbox) < (end := 4 + struct.unpack_from("=I", self.inbox)[0]):
            assert time.monotonic() < deadline
            self.words[EVENTS_READ + WAITING] = 1
            if self.words[EVENTS_WRITTEN] == self.read % 2**32:
                self.nap()
            self.take()
        event, self.inbox = self.inbox[4:end], self.inbox[end:]
        return struct.unpack_from("<Q", event, 1)[0], event[9] >> 3, event

    def await_hang_up(self):
        with contextlib.suppress(ConnectionError):
            while self.socket.recv(1):
                pass
