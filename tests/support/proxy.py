"""A loopback relay in front of the broker, to make a link go wrong on cue."""

import asyncio
import math
from contextlib import suppress

from yarl import URL


class Proxy:
    """Swallows a direction's bytes once it has relayed `limit_up` or `limit_down` of them."""

    def __init__(self, url, limit_up=math.inf, limit_down=math.inf):
        self._target = URL(url)
        self._left = {"up": limit_up, "down": limit_down}
        self._writers = []
        self.relayed = []  # The bytes of each direction of each connection.
        self.choked = asyncio.Event()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = str(self._target.with_port(self._server.sockets[0].getsockname()[1]))
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        """Drop every connection. New ones work, without limits."""
        self._left = {"up": math.inf, "down": math.inf}
        while self._writers:
            self._writers.pop().transport.abort()

    async def _accept(self, from_client, to_client):
        with suppress(OSError, asyncio.CancelledError):
            self._writers.append(to_client)
            from_broker, to_broker = await asyncio.open_connection("127.0.0.1", self._target.port)
            self._writers.append(to_broker)
            await asyncio.gather(
                self._relay(from_client, to_broker, "up"),
                self._relay(from_broker, to_client, "down"),
            )
        to_client.close()

    async def _relay(self, reader, writer, direction):
        self.relayed.append(record := bytearray())
        with suppress(OSError):
            while data := await reader.read(2**16):
                record += data
                self._left[direction] -= len(data)
                if self._left[direction] < 0:
                    self.choked.set()
                else:
                    writer.write(data)
                    await writer.drain()
        writer.close()
