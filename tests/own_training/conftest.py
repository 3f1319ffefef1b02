import pytest

from fedq_common.errors import FedqError, with_notes


@pytest.fixture
def failure(tmp_path):
    """The message with which a job is refused, or fails."""

    async def fail(job, *overrides, **options):
        with pytest.raises(FedqError) as failed:
            await job.run(*overrides, **options)
        return with_notes(failed.value).replace(str(tmp_path), "")

    return fail
