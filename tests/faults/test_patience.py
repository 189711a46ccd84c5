"""Healthy runs that take long in a hook, or are killed often."""

import cases
import pytest
from harness import faults

from robusttrain.config.schema import GuardsConfig
from robusttrain.launch.restart_policy import RestartPolicy
from robusttrain.watch.heartbeat import Phase
from robusttrain.watch.outcome import Ending, Outcome
from robusttrain.watch.stalls import RankView, TimeLimits, find_stall

BUSY = """
import pathlib, subprocess, time
from subjects import Faulty

def work(seconds):
    '''A fifth of a core, to spare the other tests.'''
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        used = time.process_time()
        while time.process_time() < used + 0.02:
            pass
        time.sleep(0.08)

class Busy(Faulty):
    def on_epoch_start(self, epoch):
        if epoch == 1 and self.rank == 1:
            script = "for _ in $(seq 50); do head -c 99999 /dev/zero | cksum; sleep 0.1; done"
            subprocess.run(script, shell=True, stdout=subprocess.DEVNULL)
            pathlib.Path("made").touch()
        while epoch == 1 and not pathlib.Path("made").exists():
            time.sleep(0.1)

    def on_save_state(self):
        if (self.step, self.rank) == (5, 0) and not pathlib.Path("saved").exists():
            pathlib.Path("saved").touch()
            work(5)
        return {}

    def on_load_state(self, state):
        pass
"""


@pytest.mark.slow
def test_a_busy_hook_outlasts_the_limit_of_a_step(space):
    space.write("config.yaml", cases.CONFIG)
    output = space.fit("trainer=cases:BusyHook", "guards.hang_timeout=4", "train.epochs=2")
    assert "Finished at step 8" in output
    assert not space.events("restart") and not space.events("slow_rank")


def test_so_do_a_hooks_busy_child_a_rank_that_waits_for_its_file_and_saving_state(space, clean):
    space.write("mine.py", BUSY)
    space.fit("trainer=mine:Busy", "guards.hang_timeout=3")
    assert not space.events("restart")
    space.assert_same_as(clean)


@pytest.mark.parametrize("facts", [{"phase": Phase.REPORTING}, {"hook_on_stack": True}])
@pytest.mark.parametrize("others_wait_in", [Phase.REPORTING, Phase.COMPUTING, Phase.SAVING])
def test_the_limits_of_a_hook(facts, others_wait_in):
    def stall(quiet, idle):
        usual = {"phase": Phase.COMPUTING, "warm": True, "quiet": quiet, "idle": idle}
        waiting = RankView(1, phase=others_wait_in, collective="it", quiet=quiet, idle=quiet)
        guards = GuardsConfig(hang_timeout=10, eval_timeout=100)
        found = find_stall([RankView(0, **usual | facts), waiting], TimeLimits(guards))
        return found and (found.culprits[0].rank, found.seconds_left, found.key)

    assert stall(10, idle=10) == (0, 0, "guards.hang_timeout")
    assert stall(20, idle=1) is None
    assert stall(399, idle=1) == (0, 1, "guards.eval_timeout")
    assert stall(200, idle=10)[1] == 0


def test_the_budget_refills_with_each_saved_step():
    def decisions(budget, saved_steps):
        policy, kill = RestartPolicy(budget, []), Outcome(Ending.KILLED)
        return [policy.decide(kill, saved).restart for saved in saved_steps]

    assert all(decisions(10, range(1, 30)))
    assert decisions(2, [1, 1, 2, 2, 2]) == [True, True, True, True, False]
    assert decisions(0, [5]) == [False]


def test_more_kills_than_the_budget_finish_if_each_follows_progress(space, clean):
    space.fit("run.max_restarts=1", faults(*(f"SIGKILL@step:{step}:1" for step in (2, 3, 7))))
    assert [event["step"] for event in space.events("resume")] == [2, 3, 7]
    space.assert_same_as(clean)
