"""Which of a user's functions a site runs, and what an older worker says to them."""

import pytest
from torch.testing import assert_close

from fedq_protos.abilities import JOB_ABILITIES
from fedq_worker.trainer import executor
from support.jobs import Job
from support.own import named
from support.privacy import NOISY, QUIET
from support.sites import CLASSES, Site, SiteJob

FIT, STEP = named(fit="plain_fit"), named(step="plain_step")
CODE = {
    "plain_step": {"train": STEP},
    "plain_fit": {"train": FIT},
    "only_numbers": {"evaluate": named(step="only_numbers")},
    "sure_of": {"evaluate": {"metrics": ["support.own:sure_of"]}},
    "Halfway": {"strategy": "support.own:Halfway"},
    "pad_with_nines": {"data": named(collate="pad_with_nines")},
}


@pytest.mark.parametrize("name", CODE)
async def test_a_site_runs_no_code_that_it_does_not_list(
    tmp_path, with_workers, failure, monkeypatch, name
):
    monkeypatch.setattr("fedq._planning.planner.policy_problems", lambda *_: [])
    job = SiteJob(tmp_path / "job", [Site(tmp_path, "north")], **CODE[name])

    assert f"policy.allow does not list support.own:{name}" in await failure(job)


def limited_site(folder):
    site = Site(
        folder, "north", policy={"allow": ["support.zoo:mlp", *(f"support.own:{k}" for k in CODE)]}
    )
    del site.pets["test"]
    site.pets |= {"classes": CLASSES, "privacy_limit": 1e15}
    return site.change()


async def test_a_step_runs_under_dp_sgd_on_limited_data_and_its_numbers_stay(
    tmp_path, with_workers
):
    tables = {"rounds": 1, "privacy": QUIET | {"max_grad_norm": 0.1}}
    site = limited_site(tmp_path)
    usual = await SiteJob(tmp_path / "usual", [site], train={"batch_size": 24}, **tables).run()
    job = SiteJob(tmp_path / "own", [site], train=STEP | {"batch_size": 24}, **tables)

    with pytest.warns(UserWarning, match="confidence has no noise and so is not recorded"):
        await job.run()

    assert_close(job.weights, usual.weights)
    assert job.history[0].keys() == usual.history[0].keys()


async def test_a_limited_site_refuses_other_code_whatever_the_coordinator_admits(
    tmp_path, with_workers, failure, monkeypatch
):
    job = SiteJob(tmp_path / "job", [limited_site(tmp_path)], privacy=NOISY, **CODE["Halfway"])
    assert "your own code may not run on it as strategy.name" in await failure(job)

    monkeypatch.setattr("fedq_coordinator.admission.rules._limits", lambda facts: [])

    assert "only a loss or train.step may run" in await failure(job)


async def test_a_worker_without_an_ability_names_the_keys(
    tmp_path, with_workers, failure, monkeypatch
):
    monkeypatch.setattr(executor, "ABILITIES", executor.ABILITIES - JOB_ABILITIES)
    job = Job(tmp_path, train=STEP | {"clip_grad_norm": 1}, model={"freeze": "0"})

    assert "too old for: model.freeze, train.clip_grad_norm, train.step" in await failure(job)


async def test_a_site_imports_no_strategy_that_a_task_leaves_out_of_its_list(
    tmp_path, with_workers, failure, monkeypatch
):
    monkeypatch.setattr("fedq._planning.planner.policy_problems", lambda *_: [])
    monkeypatch.setattr("fedq._planning.blueprint.strategy_version", lambda job: None)
    job = SiteJob(tmp_path / "job", [Site(tmp_path, "north")], **CODE["Halfway"])

    assert "no version of its strategy support.own:Halfway" in await failure(job)
