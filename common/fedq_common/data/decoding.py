"""The encoding of a text file is the one that its user names."""

import codecs

NAME_THE_ENCODING = (
    'name the one that it has as `encoding`, such as "cp1252" or "utf-16", '
    'or save it as UTF-8 (in Excel, "CSV UTF-8")'
)


def codec_for(encoding: str | None) -> str:
    """UTF-8 may begin with a byte order mark."""
    name = codecs.lookup(encoding or "utf-8").name
    return "utf-8-sig" if name == "utf-8" else name
