"""A site's Ed25519 key, by which its peers and its auditors know it."""

import base64
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedq_common.errors import InvalidInput
from fedq_common.files import sync
from fedq_protos.secure import KEY_PREFIX


class SigningKey:
    def __init__(self, file: Path) -> None:
        try:
            key = serialization.load_pem_private_key(file.read_bytes(), None)
        except FileNotFoundError:
            raise InvalidInput(f"there is no key {file}; `fedq key` makes one") from None
        except OSError as error:
            raise InvalidInput(f"cannot read the key {file}: {error.strerror}") from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InvalidInput(f"{file} is not an Ed25519 key in PEM form, without a passphrase")
        self.sign = key.sign
        self.public = KEY_PREFIX + base64.b64encode(key.public_key().public_bytes_raw()).decode()


def create_key(file: Path) -> None:
    """Readable by its owner alone. It never replaces one."""
    content = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with tempfile.NamedTemporaryFile(dir=file.parent) as draft, suppress(FileExistsError):
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        file.hardlink_to(draft.name)
    sync(file.parent)


def is_signed(content: bytes, signature: bytes, public: str) -> bool:
    key = Ed25519PublicKey.from_public_bytes(base64.b64decode(public.removeprefix(KEY_PREFIX)))
    with suppress(InvalidSignature):
        key.verify(signature, content)
        return True
    return False
