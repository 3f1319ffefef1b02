import os
import re
import sys
from pathlib import Path

import pytest

from support.examples import Example


@pytest.mark.slow
async def test_the_readmes_commands_lose_a_site_and_finish(tmp_path, fleet):
    example = Example("secure", tmp_path)
    example.out = example.folder / "runs/job"
    (commands,) = re.findall(r"```sh\n(.*?)```", (example.folder / "README.md").read_text(), re.S)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = f"cd {example.folder}\n{commands}wait"

    shell = fleet.start("shell", program=["bash", "-c", script], PATH=path)
    await shell.succeeds(400)

    first, *_, last = example.history
    assert first["clients"] == ["north", "south", "east", "west"]
    assert (last["round"], last["clients"], last["missing_sites"]) == (
        4,
        first["clients"][:3],
        ["west"],
    )
    assert last["test_accuracy"] > 0.9
    assert len(re.findall(r"^\d+:[0-9a-f]{64}$", shell.stdout, re.M)) == 4
    assert "CHANGED cohort east, north, south" in shell.stdout
