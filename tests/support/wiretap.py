"""What really crosses the in-process broker, counted apart from the coordinator's own books."""

from collections import defaultdict

import msgpack
from safetensors.torch import load

from fedq_common.transport import memory
from fedq_common.transport.chunks import write_chunk
from fedq_worker import shortcuts, transfers


class Wiretap:
    def __init__(self, monkeypatch):
        self._tasks, self._uploads = {}, defaultdict(dict)
        self.published = 0
        for link, method, note in [
            (memory._CoordinatorLink, "send_task", self._note_task),
            (memory._CoordinatorLink, "append", self._note_chunk),
            (memory._WorkerLink, "send", self._note_message),
        ]:
            monkeypatch.setattr(link, method, self._tapped(getattr(link, method), note))
        monkeypatch.setattr(transfers, "write_chunk", self._note_answer)
        self._link = shortcuts.link_or_copy
        monkeypatch.setattr(shortcuts, "link_or_copy", self._note_shard)

    def _note_shard(self, source, target):
        self.published += source.stat().st_size
        self._link(source, target)

    async def _note_answer(self, file, size, position, data):
        self.published += len(data)
        await write_chunk(file, size, position, data)

    @staticmethod
    def _tapped(method, note):
        async def tapped(link, address, body, *more):
            note(msgpack.unpackb(body))
            await method(link, address, body, *more)

        return tapped

    def _note_task(self, task):
        self._tasks[task["id"]] = task
        self.published += sum(map(len, task["enclosed"].values()))

    def _note_chunk(self, chunk):
        self.published += len(chunk["data"])

    def _note_message(self, message):
        if message["type"] == "UploadChunk":
            self._note_upload(message, message["upload"], message["position"], message["data"])
        for upload, data in message.get("enclosed", {}).items():
            self._note_upload(message, upload, 0, data)

    def _note_upload(self, message, upload, position, data):
        task = self._tasks[message["task"]]
        key = task["round"], task["work"]["clients"][0]["client"], upload.partition("-")[0]
        self._uploads[key][position] = data

    def content(self, round_number, client, kind="update"):
        chunks = self._uploads[round_number, str(client), kind]
        return b"".join(data for _, data in sorted(chunks.items()))

    def tensors(self, round_number, client, kind="update"):
        return load(self.content(round_number, client, kind))
