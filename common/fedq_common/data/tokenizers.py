"""A tokenizer as data: its vocabulary, its special tokens and its chat template."""

from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedq_common.code import Unavailable
from fedq_common.errors import InvalidInput, one_line


def transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise Unavailable(
            f"this needs transformers: pip install 'fedq[models]' ({error})"
        ) from None
    return transformers


class Tokenizer(BaseModel):
    # What transformers saves as tokenizer.json.
    definition: str
    special_tokens: dict[str, str]
    chat_template: str | None
    model_max_length: int

    @classmethod
    def named(cls, name: str) -> "Tokenizer":
        """From a folder or the hub. It runs no code from either."""
        auto = transformers().AutoTokenizer
        try:
            loaded = auto.from_pretrained(name, trust_remote_code=False)
            backend = loaded.backend_tokenizer
        except Exception as error:  # The hub, the files and their classes fail in many ways.
            raise InvalidInput(f"cannot load the tokenizer {name}: {one_line(error)}") from error
        special = {k: v for k, v in loaded.special_tokens_map.items() if isinstance(v, str)}
        if backend.get_vocab_size() <= len(loaded.all_special_tokens) + 1:
            raise InvalidInput(f"{name} holds no tokenizer; name one as data.tokenizer")
        template = loaded.get_chat_template() if loaded.chat_template else None
        return cls(
            definition=backend.to_str(),
            special_tokens=special,
            chat_template=template,
            model_max_length=loaded.model_max_length,
        )

    @classmethod
    def read(cls, path: Path) -> "Tokenizer":
        return cls.model_validate_json(path.read_bytes())

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(), encoding="utf-8")

    @cached_property
    def loaded(self) -> Any:
        """As transformers has it."""
        kind = transformers().PreTrainedTokenizerFast
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_padding()
        backend.no_truncation()
        return kind(
            tokenizer_object=backend,
            chat_template=self.chat_template,
            model_max_length=self.model_max_length,
            **self.special_tokens,
        )
