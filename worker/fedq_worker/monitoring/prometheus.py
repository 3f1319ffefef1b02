"""The metrics of the workers behind one command. docs/monitoring.md lists them."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from fedq_common.monitoring.families import counter, gauge, summary
from fedq_worker.stats import HasStats


def metrics_of(workers: Sequence[HasStats]) -> Iterator[Metric]:
    # By their place, since an id would start new series with each worker that is replaced.
    slots = {(its.site, str(n)): its for n, each in enumerate(workers) if (its := each.stats())}
    ready = {slot: int(not its.why_unready) for slot, its in slots.items()}
    tasks = {(*slot, end): n for slot, its in slots.items() for end, n in its.tasks.items()}
    phases = {(*slot, phase): t for slot, its in slots.items() for phase, t in its.phases.items()}
    memory = {
        (*slot, its.memory.device, kind): getattr(its.memory, kind)
        for slot, its in slots.items()
        if its.memory
        for kind in ("allocated", "reserved", "capacity")
    }
    yield gauge(
        "fedq_worker_ready",
        "1 if it can take tasks. The slot numbers one command's workers from 0.",
        "site slot",
        ready,
    )
    yield counter(
        "fedq_worker_tasks",
        "Tasks, by how they ended: done, error, crash, refusal, or dropped as nobody waited.",
        "site slot outcome",
        tasks,
    )
    yield summary(
        "fedq_worker_phase_seconds",
        "Time in a task's download, compute and upload.",
        "site slot phase",
        phases,
    )
    yield gauge(
        "fedq_worker_gpu_memory_bytes",
        "Allocated and reserved by torch in the trainer, and the GPU's capacity.",
        "site slot device kind",
        memory,
    )
