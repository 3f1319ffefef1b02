"""Sites and a coordinator by hand: the fixed vectors, and each lie that a site refuses."""

import shutil
from itertools import combinations

import numpy as np
import pytest
import torch
from obstore.store import LocalStore

from fedq_common.errors import RunFailed
from fedq_common.files import blob_of
from fedq_common.secure import encoding
from fedq_common.secure import site as site_steps
from fedq_common.secure.charter import Violation, quorum_of
from fedq_common.secure.encoding import UploadLayout
from fedq_common.secure.figures import exact
from fedq_common.secure.opening import OpenedSum
from fedq_common.secure.site import KeptResult, SiteProtocol
from fedq_common.signing import SigningKey, create_key
from fedq_common.strategies import BUILT_IN
from fedq_common.tensors import TensorFile, save_tensors
from fedq_protos.reports import ReceiptOutcome, Upload
from fedq_protos.secure import Charter, Cohort, Receipt, SecureSettings, Slot

SLOT = Slot(run="run", round=1, purpose="train")
CHANGES = {"a": [0.5, -1, 0.1], "b": [0.25, -1, 0], "c": [-0.5, -1, 0]}
SUM = [-67108864, -1073741824, 26843546]


class Federation:
    def __init__(self, folder, names="abc", start=None):
        self.folder, self.keys, self.receipts = folder, {}, []
        for name in names:
            create_key(folder / f"{name}.key")
        self.signing = {name: SigningKey(folder / f"{name}.key") for name in names}
        self.sites = {name: self.site(name) for name in names}
        self.charter = Charter(
            run="run",
            dataset="d",
            sites={name: [name] for name in names},
            min_sites=3,
            quorum=quorum_of(len(names), 1),
        )
        save_tensors(start or {"w": torch.zeros(3)}, folder / "start")
        self.start, self.weights = TensorFile(folder / "start"), blob_of(folder / "start")
        self.segments = encoding.segments_of(self.start.specs, ["w"], BUILT_IN["fed_avg_w"]())

    def site(self, name, **changes):
        peers = {other: key.public for other, key in self.signing.items() if other != name}
        settings = SecureSettings(**{"min_sites": 3, "peers": peers} | changes)
        store = LocalStore(self.folder / name, mkdir=True)
        return SiteProtocol(name, settings, self.signing[name], store, lambda: None)

    def join(self):
        self.keys = {name: site.join(self.charter) for name, site in self.sites.items()}
        return self

    def train(self, name, values, examples=1, inputs="inputs", figures=None, **changes):
        tensors = values if isinstance(values, dict) else {"w": torch.tensor(values).float()}
        save_tensors(tensors, path := self.folder / "update")
        found = encoding.inspect(self.segments, TensorFile(path), self.start, None)
        fields = {"site": name, "client": name, "nonce": "00", "terms": "0" * 64}
        lengths = {key: len(each) for key, each in (figures or {}).items()}
        fields |= {"examples": examples, "is_narrow": found.is_narrow, "figures": lengths}
        fixed = encoding.fixed_point({key: exact(each) for key, each in (figures or {}).items()})
        result = KeptResult(
            inputs=inputs,
            outcome=ReceiptOutcome(receipt=(receipt := Receipt(**fields | changes))),
            figures={key: [*map(str, each)] for key, each in fixed.items()},
            weights=self.weights,
            segments=self.segments,
            update=Upload(id="update", blob=blob_of(path)),
        )
        self.sites[name].keep(SLOT, result, self.folder)
        self.receipts.append(receipt)

    def trained(self, **changes):
        for name in self.join().sites:
            self.train(name, CHANGES.get(name, [0, 0, 0]), 2 if name == "c" else 1, **changes)
        return self

    def cohort(self, members=None, **changes):
        receipts = [each for each in self.receipts if each.site in (members or self.sites)]
        fields = {"charter": self.charter, "keys": self.keys, "slot": SLOT, "receipts": receipts}
        return Cohort(**fields | changes)

    def mask(self, name, cohort):
        pieces, envelopes = self.sites[name].mask(cohort, self.start, self.weights, self.folder)
        return b"".join(pieces), envelopes

    def shares(self, cohort, openers=None):
        masked = {name: self.mask(name, cohort) for name in cohort.members}
        for name, (upload, _) in masked.items():
            (self.folder / f"{name}.upload").write_bytes(upload)
        return {
            name: self.sites[name].open(cohort, {k: its[name] for k, (_, its) in masked.items()})
            for name in openers or self.sites
        }

    def opened(self, cohort=None, shares=None):
        cohort = cohort or self.cohort()
        shares, uploads = (
            shares or self.shares(cohort),
            [f"{each}.upload" for each in cohort.members],
        )
        layout = UploadLayout(self.segments, cohort)
        return OpenedSum(cohort, layout, [self.folder / each for each in uploads], shares)

    def mean(self, name="w", **options):
        return torch.cat([part for _, part in self.opened(**options).slices(name, self.start)])


@pytest.mark.parametrize(("changes", "word"), [({}, 4), ({"is_narrow": False}, 8)])
def test_both_widths_give_the_fixed_sum(tmp_path, changes, word):
    federation = Federation(tmp_path).trained(**changes)

    assert (federation.mean() * 2**30).tolist() == SUM
    assert (tmp_path / "a.upload").stat().st_size == 3 * word + 32


def test_an_upload_and_an_envelope_have_the_fixed_bytes(tmp_path, monkeypatch):
    secrets = iter(bytes([each] * 32) for each in (1, 2, 3))
    monkeypatch.setattr(site_steps.secrets, "token_bytes", lambda size: next(secrets))
    monkeypatch.setattr(site_steps, "context_of", lambda cohort: "0" * 64)
    federation = Federation(tmp_path).trained()

    upload, envelopes = federation.mask("a", federation.cohort())

    assert np.frombuffer(upload[:12], "<u4").tolist() == [75781876, 2893956683, 704962347]
    assert envelopes["b"].startswith("8384f2cdede4facc")
    assert federation.mask("a", federation.cohort()) == (upload, envelopes)


def test_of_five_sites_every_four_open_a_sum_and_no_three(tmp_path):
    assert [quorum_of(sites, 1) for sites in range(3, 11)] == [3, 3, 4, 4, 5, 5, 6, 6]
    federation = Federation(tmp_path, "abcde").trained()
    shares = federation.shares(cohort := federation.cohort("abc"))

    for four in combinations(shares, 4):
        mean = federation.mean(cohort=cohort, shares={name: shares[name] for name in four})
        assert (mean * 2**30).tolist() == SUM
    for three in combinations(shares, 3):
        with pytest.raises(RunFailed, match="do not cancel"):
            federation.opened(cohort, {name: shares[name] for name in three})


def test_a_change_of_one_stays_narrow_and_the_next_float_goes_wide(tmp_path):
    federation = Federation(tmp_path).join()

    federation.train("a", [1, -1, 0])
    federation.train("b", [np.nextafter(np.float32(1), np.float32(2)), 0, 0])

    assert [each.is_narrow for each in federation.receipts] == [True, False]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1.001 * 2**32])
def test_a_change_that_cannot_be_summed_names_its_tensor_and_no_value(tmp_path, value):
    with pytest.raises(
        Violation, match=r"^tensor 'w' holds NaN, or changed too much to be summed$"
    ):
        Federation(tmp_path).join().train("a", [value, 0, 0])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_change_of_a_thousand_clients_does_not_wrap(sign):
    examples = np.arange(1, 1001)
    parts = (torch.tensor([sign * 2.0**32]).double() for _ in examples)

    total = sum(map(encoding.quantised, parts, examples / examples.sum(), [2.0**30] * 1000))

    assert total[0] / 2**30 == pytest.approx(sign * 2.0**32, rel=1e-12)


def test_an_infinite_buffer_survives_and_complex_ones_are_summed(tmp_path):
    start = {"w": torch.zeros(3), "mask": torch.tensor([-torch.inf, 0]), "z": torch.tensor([1j])}
    federation = Federation(tmp_path, start=start).join()
    for name, value in zip("abc", (3.0, 6.0, 9.0), strict=True):
        own = {"mask": torch.tensor([-torch.inf, value]), "z": torch.tensor([value - 2j])}
        federation.train(name, start | own)

    assert federation.mean("mask").tolist() == [-torch.inf, 6]
    assert federation.mean("z").tolist() == [6 - 2j]


def test_a_figure_that_too_few_sites_have_is_in_no_sum(tmp_path):
    federation = Federation(tmp_path).join()
    for name, own in {"a": {"secret": [7]}, "b": {}, "c": {}}.items():
        federation.train(name, [0, 0, 0], figures={"loss": [-0.25, 2**99]} | own)

    assert federation.opened().figures == {"loss": [-0.75, 3 * 2**99]}
    with pytest.raises(Violation, match="'loss' is too large"):
        encoding.fixed_point({"loss": exact([2**100 + 1])})


@pytest.mark.parametrize(
    ("settings", "charter", "refusal"),
    [
        ({}, {"sites": {"a": ["a"], "b": ["b"], "x": ["x"]}}, "no key for site x"),
        ({}, {"sites": {"b": ["b"], "c": ["c"], "d": ["d"]}}, "does not name this site"),
        ({}, {"min_sites": 2}, "min_sites"),
        ({"min_sites": "all"}, {}, "needs 4"),
        ({"min_sites": "all"}, {"sites": {"a": ["a"], "b": ["b"]}, "min_sites": 2}, "needs 3"),
        ({}, {"quorum": 2}, "quorum of 2"),
        ({"min_sites": 4, "colluders": 2}, {"min_sites": 4}, "quorum of 3"),
    ],
)
def test_a_weaker_charter_is_refused(tmp_path, settings, charter, refusal):
    federation = Federation(tmp_path, "abcd")

    with pytest.raises(Violation, match=refusal):
        federation.site("a", **settings).join(federation.charter.model_copy(update=charter))


def test_a_charter_cannot_change_and_a_second_worker_gives_the_same_key(tmp_path):
    federation = Federation(tmp_path, "abcd").trained()
    other = federation.charter.model_copy(update={"min_sites": 4})

    assert federation.site("a").join(federation.charter) == federation.keys["a"]
    with pytest.raises(Violation, match="another charter"):
        federation.sites["a"].join(other)
    with pytest.raises(Violation, match="another charter"):
        federation.mask("a", federation.cohort(charter=other))


def test_a_key_that_the_coordinator_has_made_is_refused(tmp_path):
    (tmp_path / "fake").mkdir()
    federation, fake = Federation(tmp_path).trained(), Federation(tmp_path / "fake").join()

    with pytest.raises(Violation, match="key of site b is not signed"):
        federation.mask("a", federation.cohort(keys=federation.keys | {"b": fake.keys["b"]}))


@pytest.mark.parametrize(
    ("site", "lie", "refusal"),
    [
        ("b", {"terms": "1" * 64}, "different models or settings"),
        ("b", {"examples": 0}, "needs 3 sites with examples"),
        ("b", {"site": "c"}, "lacks some of the clients"),
        ("b", {"site": "x"}, "not those of the charter"),
        ("b", {"site": "c", "client": "c"}, "a client twice"),
        ("a", {"examples": 10**9}, "receipts that this site gave"),
    ],
)
def test_a_cohort_that_would_expose_a_site_is_refused(tmp_path, site, lie, refusal):
    federation = Federation(tmp_path).trained()
    receipts = [r.model_copy(update=lie) if r.site == site else r for r in federation.receipts]

    with pytest.raises(Violation, match=refusal):
        federation.mask("a", federation.cohort(receipts=receipts))


def test_a_site_opens_one_cohort_of_a_slot(tmp_path):
    federation = Federation(tmp_path, "abcd").trained()
    first = federation.shares(federation.cohort(), "abc")

    assert federation.shares(federation.cohort(), "abc") == first
    for site in "abc":
        with pytest.raises(Violation, match="already opened"):
            federation.shares(federation.cohort("abc"), site)


def test_a_site_that_has_forgotten_what_it_opened_cannot_join_again(tmp_path):
    federation = Federation(tmp_path, "abcd").trained()
    federation.shares(federation.cohort(), "abd")
    shutil.rmtree(tmp_path / "d" / "runs")
    federation.join()

    with pytest.raises(Violation, match="key for the run has changed"):
        federation.mask("a", federation.cohort("abc"))


def test_the_envelope_of_another_context_or_for_another_site_opens_nothing(tmp_path):
    federation = Federation(tmp_path, "abcd").trained()
    small, whole = federation.cohort("abc"), federation.cohort()

    for cohort, receiver in ((whole, "a"), (small, "b")):
        envelopes = {name: federation.mask(name, cohort)[1][receiver] for name in "abc"}
        with pytest.raises(Violation, match="not those of this cohort"):
            federation.sites["a"].open(small, envelopes)
    assert federation.shares(whole, "a")


def test_a_filled_slot_takes_no_other_inputs_and_no_other_weights(tmp_path):
    federation = Federation(tmp_path).trained()

    with pytest.raises(Violation, match="from other inputs"):
        federation.train("a", [0, 0, 0], inputs="other")
    federation.weights = blob_of(tmp_path / "a.key")
    with pytest.raises(Violation, match="not the weights"):
        federation.mask("a", federation.cohort())


def test_a_client_without_examples_cannot_change_how_its_site_encodes(tmp_path):
    federation = Federation(tmp_path)
    federation.charter.sites["a"].append("empty")
    federation.trained()
    federation.segments = encoding.segments_of(federation.start.specs, [], BUILT_IN["fed_avg_w"]())
    federation.train("a", [0, 0, 0], 0, client="empty")

    with pytest.raises(Violation, match="clients were given different"):
        federation.mask("a", federation.cohort())
