"""Keys, masks, shares and envelopes. All but Shamir's scheme is `cryptography`'s."""

from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

DOMAIN = "fedq-secagg-1"
KEY_BYTES = 32
_PRIME = 2**255 - 19
_BLOCK_BYTES = 16
# Each key seals one message only, the same one every time.
_NONCE = bytes(12)


def derive(secret: bytes, *labels: str, length: int = KEY_BYTES) -> bytes:
    return HKDF(SHA256(), length, None, "/".join([DOMAIN, *labels]).encode()).derive(secret)


def public_half(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agreement(secret: bytes, theirs: bytes) -> bytes:
    own = X25519PrivateKey.from_private_bytes(secret)
    return own.exchange(X25519PublicKey.from_public_bytes(theirs))


def mask_bytes(key: bytes, offset: int, size: int) -> memoryview:
    """A stretch of AES-256-CTR's stream, which begins at counter zero."""
    block, skipped = divmod(offset, _BLOCK_BYTES)
    stream = Cipher(algorithms.AES(key), modes.CTR(block.to_bytes(_BLOCK_BYTES))).encryptor()
    stream.update(bytes(skipped))
    return memoryview(stream.update(bytes(size)))


class SelfMask:
    """A key, as the constant term of a polynomial that follows from a site's secret."""

    def __init__(self, secret: bytes, context: str, quorum: int) -> None:
        drawn = (derive(secret, "self", context, str(k), length=64) for k in range(quorum))
        self._coefficients = [int.from_bytes(each, "little") % _PRIME for each in drawn]
        self.key = self.share(0)

    def share(self, x: int) -> bytes:
        value = sum(each * x**power for power, each in enumerate(self._coefficients))
        return (value % _PRIME).to_bytes(KEY_BYTES, "little")


def key_from_shares(shares: Mapping[int, bytes]) -> bytes:
    """Lagrange's polynomial at 0. With fewer than the quorum, it is of no use."""
    total = 0
    for x, share in shares.items():
        term = int.from_bytes(share, "little")
        for other in shares.keys() - {x}:
            term = term * other * pow(other - x, -1, _PRIME) % _PRIME
        total += term
    return (total % _PRIME).to_bytes(KEY_BYTES, "little")


class Pair:
    """What a site and one other derive from their agreement, for one context."""

    def __init__(self, secret: bytes, own: str, other: str, its_key: bytes, context: str) -> None:
        self._shared, self._context = agreement(secret, its_key), context
        self._own, self._other = own, other
        self.mask_key = derive(self._shared, "pair", context)
        self.sign = 1 if own < other else -1

    def seal(self, share: bytes) -> bytes:
        return self._cipher(self._own, self._other).encrypt(_NONCE, share, None)

    def unseal(self, envelope: bytes) -> bytes:
        """Raises InvalidTag unless the other site has sealed it for this one, in this context."""
        return self._cipher(self._other, self._own).decrypt(_NONCE, envelope, None)

    def _cipher(self, sender: str, receiver: str) -> AESGCM:
        return AESGCM(derive(self._shared, "share", self._context, sender, receiver))
