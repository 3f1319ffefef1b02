"""How tasks and lists of names read in a sentence."""

from rich.filesize import decimal

from fedq_protos.reports import TransferProgress
from fedq_protos.tasks import Request

_NOUNS = {
    "evaluate": "the evaluation",
    "predict": "the prediction",
    "survey": "the survey",
    "join": "the exchange of keys",
    "mask": "the masking",
    "open": "the opening of a sum",
}


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def subject_of(task: Request) -> str:
    return _NOUNS.get(task.kind) or f"client {some(task.clients)}"


def transfer_in_words(transfer: TransferProgress) -> str:
    done, total, rate = transfer.done, transfer.total, transfer.bytes_per_second
    verb = "uploading" if transfer.is_upload else "downloading"
    said = f"{verb}, {decimal(done)} of {decimal(total)}"
    if not rate:
        return said
    minutes, seconds = divmod(max(0, total - done) // rate, 60)
    return f"{said} at {decimal(rate)}/s, {minutes}:{seconds:02} left"
