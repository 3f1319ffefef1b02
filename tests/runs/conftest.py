import sys

import pytest

from fedq_common.errors import InvalidInput, with_notes


@pytest.fixture(autouse=True)
def forget_users_modules():
    """Each real command imports the files beside its job anew. Runs in this process do not."""

    def forget():
        for name in ("model", "layers"):
            sys.modules.pop(name, None)

    forget()
    yield forget
    forget()


def _contents(folder):
    paths = [folder, *folder.rglob("*")] if folder.exists() else []
    return {path: path.is_file() and path.read_bytes() for path in paths if path.name != "lock"}


@pytest.fixture
def refusal(tmp_path):
    """The message with which a job is refused, having left --out as it was."""

    async def refuse(job, *overrides, **options):
        before = _contents(job.out)
        with pytest.raises(InvalidInput) as refused:
            await job.run(*overrides, **options)
        assert _contents(job.out) == before
        assert "Traceback" not in str(refused.value)
        # The folder is named after the test, whose words must not pass for the message's.
        return with_notes(refused.value).replace(str(tmp_path), "")

    return refuse
