"""Submits NVFlare's own FedAvg recipe, once every site is there.

python -m nvflare_admin ADMIN_KIT
"""

import json
import sys
import time
from contextlib import closing
from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import ExchangeFormat
from nvflare.fuel.flare_api.flare_api import new_secure_session
from trial_link import CLIENTS, FOLDER, ROUNDS

HERE = Path(__file__).parent
# By default a site asks for a task every 2 s, and the server looks for results every 0.5 s.
# A third poll of 0.5 s, between a site and its script, has no setting.
POLL_SECONDS = 0.05


def export_job() -> Path:
    recipe = FedAvgRecipe(
        name="wire",
        model={"class_path": "nvflare_server.Model"},
        train_script=str(HERE / "nvflare_site.py"),
        server_expected_format=ExchangeFormat.PYTORCH,  # Spares it a conversion each way.
        min_clients=CLIENTS,
        num_rounds=ROUNDS,
    )
    recipe.add_server_file(str(HERE / "nvflare_server.py"))
    recipe.add_server_config({"server": {"task_request_interval": POLL_SECONDS}})
    recipe.export(str(FOLDER))

    # The recipe has no arguments for these two.
    (file,) = FOLDER.glob("wire/*/config/config_fed_server.json")
    config = json.loads(file.read_bytes())
    (fed_avg,) = config["workflows"]
    fed_avg["args"] |= {"task_check_period": POLL_SECONDS}
    config["components"] += [{"id": "round_timer", "path": "nvflare_server.RoundTimer"}]
    file.write_text(json.dumps(config))
    return FOLDER / "wire"


if __name__ == "__main__":
    job, kit = export_job(), Path(sys.argv[1])
    with closing(new_secure_session(kit.name, str(kit), timeout=300)) as admin:
        while len(admin.get_system_info().client_info) != CLIENTS:
            time.sleep(0.25)
        admin.submit_job(str(job))
