"""The arguments that ask for differential privacy."""

from fedq_common.errors import Unsupported

DEFAULT_MAX_GRAD_NORM = 1.0


def refuse_privacy(max_grad_norm: float | None = None, **budgets: float | None) -> None:
    """A budget that is None or negative asks for no privacy."""
    asked = [name for name, value in budgets.items() if value is not None and not value < 0]
    if max_grad_norm not in (None, DEFAULT_MAX_GRAD_NORM):
        asked.append("max_grad_norm")
    if asked:
        raise Unsupported(
            f"{' and '.join(asked)} cannot be honoured: the Python API has no differential privacy"
        )
