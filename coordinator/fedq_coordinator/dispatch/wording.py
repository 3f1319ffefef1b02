"""How tasks and lists of names read in a sentence."""

from fedq_protos.tasks import Request

_NOUNS = {"evaluate": "the evaluation", "predict": "the prediction", "survey": "the survey"}


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def subject_of(task: Request) -> str:
    return _NOUNS.get(task.kind) or f"client {some(task.clients)}"
