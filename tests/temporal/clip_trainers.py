"""The temporal recipe, with a record of what each rank computed, and with a kill."""

import json
from pathlib import Path

from subjects import strike

from robusttrain.recipes.temporal import Temporal


class Watched(Temporal):
    faults = ()

    def compute_losses(self, model, batch):
        list(strike(self.faults, "step", self.step, self.rank))
        remembered = [state is not None and bool(state.any()) for state in self.carried()]
        losses = super().compute_losses(model, batch)
        row = {"step": self.step, "keys": sorted(losses), "remembered": any(remembered)}
        with Path(f"seen-{self.rank}.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        return losses


class Killed(Watched):
    faults = ("SIGKILL@step:9:1",)
