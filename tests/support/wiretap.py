"""What really crosses the in-process broker, counted apart from the coordinator's own books."""

from collections import defaultdict

import msgpack
from safetensors.torch import load

from fedq_common.transport import memory


class Wiretap:
    def __init__(self, monkeypatch):
        self._tasks, self._uploads = {}, defaultdict(dict)
        self.streamed = 0
        for link, method, note in [
            (memory._CoordinatorLink, "send_task", self._note_task),
            (memory._CoordinatorLink, "append", self._note_chunk),
            (memory._WorkerLink, "send", self._note_message),
        ]:
            monkeypatch.setattr(link, method, self._tapped(getattr(link, method), note))

    @staticmethod
    def _tapped(method, note):
        async def tapped(link, address, body, *more):
            note(msgpack.unpackb(body))
            await method(link, address, body, *more)

        return tapped

    def _note_task(self, task):
        self._tasks[task["id"]] = task

    def _note_chunk(self, chunk):
        self.streamed += len(chunk["data"])

    def _note_message(self, message):
        if message["type"] == "UploadChunk":
            task = self._tasks[message["task"]]
            kind = message["upload"].partition("-")[0]
            key = task["round"], task["work"]["clients"][0]["client"], kind
            self._uploads[key][message["position"]] = message["data"]

    def content(self, round_number, client, kind="update"):
        chunks = self._uploads[round_number, str(client), kind]
        return b"".join(data for _, data in sorted(chunks.items()))

    def tensors(self, round_number, client, kind="update"):
        return load(self.content(round_number, client, kind))
