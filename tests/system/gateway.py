"""Starts `latent http` in front of a daemon."""

import contextlib
import http.client
import json
import re
import subprocess
import tempfile
from pathlib import Path

import anthropic
import openai
from harness import PATIENCE_SECONDS, command, wait_until

KEYS = ["3f9c1d0b7a5e4c28", "sk-Zq81xT0pLm4vB7nR2w", "0b9d6e7c-41aa-4c1e-9d0f-5a2b7c3e8f10"]


def read_events(text):
    named = re.findall(r"^event: (.*)\ndata: (.*)\n\n", text, re.MULTILINE)
    events = [json.loads(data) for _, data in named]
    assert [event["type"] for event in events] == [name for name, _ in named] and text.count("\ndata: ") == len(named)
    return events


class Gateway:
    def __init__(self, process, address, log):
        self.process = process
        self.log = log
        self.address = address

    def client(self, key="none"):
        """The official client. It does not retry, so that a test sees each failure."""
        return openai.OpenAI(base_url=f"{self.address}/v1", api_key=key, max_retries=0, timeout=PATIENCE_SECONDS)

    def anthropic(self, key="none"):
        return anthropic.Anthropic(base_url=self.address, api_key=key, max_retries=0, timeout=PATIENCE_SECONDS)

    def events(self, path, body):
        """A stream's named events, as the objects that they carry."""
        response = self.ask(path, {**body, "stream": True})
        assert response.status == 200, response.text
        return read_events(response.text)

    def prompt_tokens(self, **chat):
        """The ids of a request to Chat Completions."""
        return json.loads(self.ask("/tokenize", chat).text)["tokens"]

    def connect(self):
        return http.client.HTTPConnection(self.address.removeprefix("http://"), timeout=PATIENCE_SECONDS)

    def ask(self, path, body=None, method=None, **headers):
        """The response, with its body as `text`. A dict is sent as JSON."""
        with contextlib.closing(self.connect()) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method or ("GET" if body is None else "POST"), path, data, named)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response


@contextlib.contextmanager
def serve_http(socket, *flags, wrapper=(), **options):
    """A gateway on a free port of loopback, which must exit with 0 on SIGTERM afterwards."""
    line = [
        *wrapper,
        *command("latent", "http", *(["--socket", socket] if socket else []), "--listen", "127.0.0.1:0", *flags),
    ]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(line, stderr=log, **options) as process:
        said = Path(log.name).read_text

        def address():
            assert process.poll() is None, said()
            return re.search(r"listening on (\S+);", said())

        try:
            yield Gateway(process, wait_until(address, "the gateway listens")[1], said)
            process.terminate()
            assert process.wait(PATIENCE_SECONDS) == 0, said()
        finally:
            process.kill()
