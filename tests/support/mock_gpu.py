"""On the CPU, stand-ins for a CUDA graph and for CUDA's streams."""

import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import reduce
from operator import or_

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedq_worker.trainer.streams import MAX_LANES, Streams


class OperatorTape(TorchDispatchMode):
    """Like a graph, it replays operators on the tensors that it saw, and skips all Python."""

    def __init__(self, step):
        super().__init__()
        self.calls = []
        with self:
            step()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten" and not operator.is_view:
            call = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs or {}, result))
            self.calls.append((operator, *call))
        return result

    def __call__(self):
        for operator, args, kwargs, recorded in self.calls:
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


class Memory:
    def __init__(self, owner):
        self.owner, self.written, self.used, self.kept_by = owner, Counter(), Counter(), set()


class WatchedStreams(Streams, TorchDispatchMode):
    """Runs everything at once, but notes each use of memory whose order CUDA would leave open.

    Each stream has a vector clock. As in torch's allocator, freed memory goes straight back to
    the stream that allocated it.
    """

    lanes = MAX_LANES

    def __init__(self):
        TorchDispatchMode.__init__(self)
        self.current, self.races, self.turns = "main", [], []
        self._clocks, self._memories = defaultdict(Counter), {}
        self._freed = defaultdict(list)

    @contextmanager
    def lane(self, index):
        self.current = index
        try:
            yield
        finally:
            # With the other lanes whose latest work may still be running.
            seen = self._clocks[index]
            others = set(self._clocks) - {index, "main", "sending"}
            self.turns.append((index, sum(self._clocks[o][o] > seen[o] for o in others)))
            self.current = "main"

    def mark(self):
        return self._clocks[self.current].copy()

    def follow(self, mark, keeping=()):
        self._clocks[self.current] |= mark
        for tensor in keeping:
            self._memory(tensor).kept_by.add(self.current)

    def send(self, tensors):
        receiver, self.current = self.current, "sending"
        # Through NumPy, since the host's memory belongs to no stream.
        sent = {name: torch.tensor(each.numpy()).clone() for name, each in tensors.items()}
        arrived, self.current = self.mark(), receiver
        self.follow(arrived, sent.values())
        return sent

    def fetch(self, tensors):
        copies = {name: each.detach().contiguous().clone() for name, each in tensors.items()}
        return lambda: copies

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.is_view or operator.namespace != "aten":
            return result
        self._clocks[self.current][self.current] += 1
        while freed := self._freed[self.current]:
            self._require_after(freed.pop(), "reuse of freed memory")
        formal = operator._schema.arguments
        given = dict(zip((each.name for each in formal), args, strict=False)) | (kwargs or {})
        for each in formal:
            writes = bool(each.alias_info and each.alias_info.is_write)
            self._use(given.get(each.name), operator, writes=writes)
        self._use(result, operator, writes=True)
        return result

    def _use(self, value, operator, *, writes):
        for tensor in tree_leaves(value):
            if isinstance(tensor, torch.Tensor):
                memory, now = self._memory(tensor), self._clocks[self.current][self.current]
                self._require_after(memory.used if writes else memory.written, operator)
                memory.used[self.current] = now
                if writes:
                    memory.written[self.current] = now

    def _require_after(self, earlier, what):
        if unordered := earlier - self._clocks[self.current]:
            self.races.append(f"{what} on {self.current} races with {list(unordered)}")

    def _memory(self, tensor):
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._memories:
            self._memories[key] = Memory(self.current)
            weakref.finalize(storage, self._free, key)
        return self._memories[key]

    def _free(self, key):
        memory = self._memories.pop(key)
        # The allocator waits for the streams that kept it, and so for all that they have followed.
        awaited = reduce(or_, (self._clocks[stream] for stream in memory.kept_by), Counter())
        uses = {stream: at for stream, at in memory.used.items() if at > awaited[stream]}
        self._freed[memory.owner].append(Counter(uses))
