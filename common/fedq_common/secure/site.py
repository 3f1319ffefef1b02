"""A site's steps. Each writes its record once, before it answers, and a race's loser sends the
winner's. So any of the site's workers can do any step, and repeat it after a crash.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import obstore
from cryptography.exceptions import InvalidTag
from obstore.store import ObjectStore

from fedq_common.object_store import create_once, fetch_blob, put_file, read, wait_for_transfer
from fedq_common.secure import primitives
from fedq_common.secure.charter import (
    Violation,
    check_charter,
    check_cohort,
    context_of,
    place_of,
    to_sign,
)
from fedq_common.secure.encoding import MaskKeys, Segment, UploadLayout, quantised
from fedq_common.secure.primitives import Pair, SelfMask
from fedq_common.signing import SigningKey
from fedq_common.tensors import TensorFile
from fedq_protos.names import Blob
from fedq_protos.reports import ReceiptOutcome, Upload
from fedq_protos.secure import Charter, Cohort, SecureSettings, SignedKey, Slot
from fedq_protos.wire import AnyMessage, BadMessage, Message, decode, encode


class _Membership(Message, wire_type="Membership"):
    charter: Charter
    secret: bytes


class KeptResult(Message, wire_type="KeptResult"):
    """One client's, for one slot."""

    # A hash of its task's.
    inputs: str
    outcome: ReceiptOutcome
    # In fixed point. As text, since they have up to 256 bits.
    figures: dict[str, list[str]]
    weights: Blob | None = None
    segments: list[Segment] = []  # noqa: RUF012
    update: Upload | None = None
    # Under client-level privacy, what its change is multiplied by.
    clipping: float | None = None

    def uploads(self) -> list[Upload]:
        states = (each.state for each in self.outcome.clients)
        return [each for each in (self.update, *states) if each]


class Masked(NamedTuple):
    pieces: Iterator[memoryview]
    envelopes: dict[str, str]


class SiteProtocol:
    def __init__(
        self,
        site: str,
        settings: SecureSettings,
        key: SigningKey,
        store: ObjectStore,
        pulse: Callable[[], None],
    ) -> None:
        self._site, self._settings, self._key = site, settings, key
        self._store, self._pulse = store, pulse

    def join(self, charter: Charter) -> SignedKey:
        check_charter(charter, self._site, self._settings)
        fresh = _Membership(charter=charter, secret=secrets.token_bytes(primitives.KEY_BYTES))
        membership = self._create(_membership_key(charter.run), fresh)
        if membership.charter != charter:
            raise Violation("this site has joined the run under another charter")
        public = primitives.public_half(membership.secret).hex()
        signature = self._key.sign(to_sign(charter, self._site, public))
        return SignedKey(key=public, signature=signature.hex())

    def charter_of(self, run: str) -> Charter:
        return self._membership(run).charter

    def kept(self, slot: Slot, client: str, inputs: str) -> KeptResult | None:
        return _if_of(inputs, self._find(_result_key(slot, client), KeptResult))

    def keep(self, slot: Slot, result: KeptResult, folder: Path) -> KeptResult:
        """Its uploads are in the folder. Returns the result that was stored first."""
        for upload in result.uploads():
            putting = put_file(self._store, _file_key(slot, upload), folder / upload.id)
            wait_for_transfer(putting, self._pulse)
        first = self._create(_result_key(slot, result.outcome.receipt.client), result)
        _if_of(result.inputs, first)
        return first

    def fetch(self, slot: Slot, upload: Upload, path: Path) -> None:
        if not fetch_blob(self._store, _file_key(slot, upload), upload.blob, path, self._pulse):
            raise Violation("its kept result is missing or damaged, and is not computed again")

    def forget_updates_before(self, slot: Slot) -> None:
        for each in obstore.list(self._store, f"{_folder(slot.run)}/files").collect():
            number = each["path"].rpartition("/")[2].partition("-")[0]
            if number.isdecimal() and int(number) < slot.round:
                with suppress(FileNotFoundError):
                    obstore.delete(self._store, each["path"])

    def mask(
        self, cohort: Cohort, start: TensorFile | None, weights: Blob | None, scratch: Path
    ) -> Masked:
        """It stores nothing, and gives the same bytes every time."""
        secret, context, pairs = self._accept(cohort)
        results = self._own_results(cohort)
        if any(each.weights != weights for each in results):
            raise Violation("these are not the weights that the round began with")
        if any(each.segments != results[0].segments for each in results):
            raise Violation("this site's clients were given different models or settings")
        self_mask = SelfMask(secret, context, cohort.charter.quorum)
        others = (pairs[site] for site in cohort.members if site != self._site)
        keys = [(self_mask.key, 1), *((each.mask_key, each.sign) for each in others)]
        updates = []
        for number, result in enumerate(results):
            if result.update:
                self.fetch(cohort.slot, result.update, path := scratch / f"kept-{number}")
                updates.append((result, TensorFile(path)))
        envelopes = {
            site: pair.seal(self_mask.share(place_of(site, cohort.charter))).hex()
            for site, pair in pairs.items()
        }
        return Masked(self._pieces(cohort, results, updates, start, keys), envelopes)

    def _pieces(
        self,
        cohort: Cohort,
        results: list[KeptResult],
        updates: list[tuple[KeptResult, TensorFile]],
        start: TensorFile | None,
        keys: MaskKeys,
    ) -> Iterator[memoryview]:
        layout = UploadLayout(results[0].segments, cohort)
        examples = [each.examples for each in cohort.receipts if each.examples]
        for segment in layout.segments.values():
            for part in segment.slices():
                word = layout.word(segment)
                words = np.zeros(layout.place(segment, part)[1] // word.itemsize, word)
                for result, update in updates:
                    assert start
                    change, clipping = segment.change(update, start, part), result.clipping
                    if clipping is None:
                        weight = result.outcome.receipt.examples / sum(examples)
                    else:  # Clients count equally, and buffers would have no noise.
                        weight = clipping / len(examples) * (segment.kind != "buffer")
                    words += quantised(
                        change, weight, segment.scale, toward_zero=clipping is not None
                    )
                layout.apply_masks(words, keys, segment, part)
                yield words.data.cast("B")
                self._pulse()
        figures = ({k: [*map(int, v)] for k, v in each.figures.items()} for each in results)
        yield memoryview(layout.add_figures(map(layout.figure_words, figures), keys))

    def open(self, cohort: Cohort, envelopes: dict[str, str]) -> dict[str, str]:
        """Its share of each member's self mask. It does this for one cohort of a slot."""
        _, context, pairs = self._accept(cohort)
        try:
            shares = {k: pairs[k].unseal(bytes.fromhex(envelopes[k])).hex() for k in cohort.members}
        except (KeyError, InvalidTag):
            raise Violation("the envelopes are not those of this cohort") from None
        opened = f"{_slot_folder(cohort.slot)}/opened"
        if create_once(self._store, opened, context.encode()) != context.encode():
            raise Violation("this site has already opened the sum of another cohort for this round")
        return shares

    def _accept(self, cohort: Cohort) -> tuple[bytes, str, dict[str, Pair]]:
        membership = self._membership(cohort.slot.run)
        if cohort.charter != membership.charter:
            raise Violation("this site has joined the run under another charter")
        check_cohort(cohort, self._settings.peers | {self._site: self._key.public})
        secret, context = membership.secret, context_of(cohort)
        if cohort.keys[self._site].key != primitives.public_half(secret).hex():
            raise Violation("this site has lost the secret with which it joined the run")
        # A site that has lost its records could join anew, and help to open a second cohort.
        keys = " ".join(its.key for _, its in sorted(cohort.keys.items())).encode()
        if create_once(self._store, f"{_folder(cohort.slot.run)}/keys", keys) != keys:
            raise Violation("a site's key for the run has changed, as it does after a restore")
        pairs = {
            site: Pair(secret, self._site, site, bytes.fromhex(its.key), context)
            for site, its in cohort.keys.items()
        }
        return secret, context, pairs

    def _own_results(self, cohort: Cohort) -> list[KeptResult]:
        receipts = [each for each in cohort.receipts if each.site == self._site]
        found = (self._find(_result_key(cohort.slot, each.client), KeptResult) for each in receipts)
        results = [each for each in found if each]
        if not receipts or receipts != [each.outcome.receipt for each in results]:
            raise Violation("the cohort does not have the receipts that this site gave")
        return results

    def _membership(self, run: str) -> _Membership:
        if not (membership := self._find(_membership_key(run), _Membership)):
            raise Violation("this site has not joined the run, or has lost its record of that")
        check_charter(membership.charter, self._site, self._settings)  # They may have changed.
        return membership

    def _find(self, key: str, kind: type[AnyMessage]) -> AnyMessage | None:
        with suppress(FileNotFoundError):
            return _decoded(read(self._store, key), kind)
        return None

    def _create(self, key: str, record: AnyMessage) -> AnyMessage:
        return _decoded(create_once(self._store, key, encode(record, checksum=True)), type(record))


def _decoded(stored: bytes, kind: type[AnyMessage]) -> AnyMessage:
    try:
        return decode(stored, kind, largest=len(stored))
    except BadMessage:
        raise Violation("a record in its state store is damaged") from None


def _if_of(inputs: str, result: KeptResult | None) -> KeptResult | None:
    if result and result.inputs != inputs:
        raise Violation("this site already has a result for the round, from other inputs")
    return result


def _folder(run: str) -> str:
    return f"runs/{run}/secure"


def _membership_key(run: str) -> str:
    return f"{_folder(run)}/membership"


def _slot_folder(slot: Slot) -> str:
    return f"{_folder(slot.run)}/{slot.round}-{slot.purpose}"


def _result_key(slot: Slot, client: str) -> str:
    return f"{_slot_folder(slot)}/{hashlib.sha256(client.encode()).hexdigest()[:32]}"


def _file_key(slot: Slot, upload: Upload) -> str:
    return f"{_folder(slot.run)}/files/{slot.round}-{upload.blob.sha256}"
