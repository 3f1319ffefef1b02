"""The node behind `--broker local`, which lasts for one command and then is thrown away."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager

from fedq._broker.node import Node, running_node
from fedq_common.files import scratch_folder

LOCAL = "local"


@asynccontextmanager
async def temporary_node() -> AsyncIterator[Awaitable[Node]]:
    """It starts in the background. If that fails, only whoever awaits it is told."""
    async with AsyncExitStack() as resources:
        scratch = resources.enter_context(scratch_folder("fedq-broker-"))
        node = running_node(scratch, keeps_queues=False)
        starting = asyncio.create_task(resources.enter_async_context(node))
        try:
            yield starting
        finally:
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
