from support.failing import _refusals_are_final, failure  # noqa: F401
