from support.awkward import layers, stateful_layers  # noqa: F401  They fill the registry.
