"""A loopback relay in front of the broker, to make a link go wrong on cue."""

import asyncio
import math
import time
from collections import Counter
from contextlib import suppress

from yarl import URL


class Proxy:
    """Swallows a direction's bytes once it has relayed `limit_up` or `limit_down` of them.

    Its connections share `megabits` each way. While `flowing` is clear it is a black hole.
    It listens on `listener`, if it is given a socket.
    """

    def __init__(
        self, url, limit_up=math.inf, limit_down=math.inf, megabits=math.inf, listener=None
    ):
        self._place = {"sock": listener} if listener else {"host": "127.0.0.1", "port": 0}
        self.megabits, self.moved, self._free_at = megabits, Counter(), Counter()
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._target = URL(url)
        self._left = {"up": limit_up, "down": limit_down}
        self._writers = []
        self.relayed = []  # The bytes of each direction of each connection.
        self.choked = asyncio.Event()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, **self._place)
        self.url = str(self._target.with_port(self._server.sockets[0].getsockname()[1]))
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.flowing.set()
        self.cut()

    def cut(self):
        """Drop every connection. New ones work, without limits."""
        self._left = {"up": math.inf, "down": math.inf}
        while self._writers:
            self._writers.pop().transport.abort()

    async def cut_every(self, seconds):
        while True:
            await asyncio.sleep(seconds)
            self.cut()

    async def _cross(self, direction, size):
        await self.flowing.wait()
        now = time.monotonic()
        self._free_at[direction] = max(now, self._free_at[direction]) + size * 8e-6 / self.megabits
        await asyncio.sleep(self._free_at[direction] - now)
        self.moved[direction] += size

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
            while data := await reader.read(2**13 if self.megabits < 10 else 2**16):
                if writer.is_closing():
                    break
                await self._cross(direction, len(data))
                record += data
                self._left[direction] -= len(data)
                if self._left[direction] < 0:
                    self.choked.set()
                else:
                    writer.write(data)
                    await writer.drain()
        await self.flowing.wait()
        writer.close()
