"""The reference jobs, as changes to job.toml. As a script, it runs each into a folder."""

import sys
from pathlib import Path

JOB = Path(__file__).with_name("job.toml")
_STRATEGIES = """fed_avg_w fed_avg_g fed_avg_u fed_prox fed_scr fed_stc fed_avg_m fed_adagrad
fed_adam fed_yogi scaffold median trimmed_mean"""
VARIANTS = {name: [f"strategy={name}"] for name in _STRATEGIES.split()} | {
    # With one client at work, no order of arrival can matter.
    "fed_buff": ['strategy={name="fed_buff", buffer_size=1}', "round.fraction=0.25"],
    "graph": ["model.form=graph", "round.clients_per_task=2"],
    "top_k": ["compression.top_k=0.3"],
    "int8": ['compression={dtype="int8", error_feedback=true}', "strategy=fed_avg_u"],
    "personal": [
        "personal.batch_norm=true",
        "train.keep_optimizer_state=true",
        "train.optimizer=adam",
    ],
    "dirichlet": ["data.partition=dirichlet", "train.steps=3"],
}

if __name__ == "__main__":
    from fedq._cli import app

    for name, changes in VARIANTS.items():
        options = [f"--out={sys.argv[1]}/{name}", "--device=cpu", "--log-level=error"]
        app(
            ["run", str(JOB), *options, *(f"--set={each}" for each in changes)],
            standalone_mode=False,
        )
