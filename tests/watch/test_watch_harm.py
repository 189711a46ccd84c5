"""`robusttrain watch` changes nothing about the command, and ends it only when told to."""

import ast
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import waits
from watching import JOB_PYTHON, reports_in, watch

from robusttrain.watch.command import injected

COUNTS_SIGNALS = """
import os, signal, sys, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
    signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
print("terminal" * all(map(os.isatty, range(3))), "ready", flush=True)
while not os.path.exists("leave"):
    time.sleep(0.01)
sys.exit(7)
"""


def python(space, source, *flags, **options):
    space.write("job.py", source)
    return watch(space, *flags, "--", sys.executable, "job.py", **options)


def test_streams_arguments_and_the_status_pass_through(space):
    source = (
        "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); "
        "sys.stderr.write(ascii(sys.argv[1:]))"
    )
    arguments = ["--", "--kill-after", "a b", "", "-h", "细胞"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    job = watch(space, "--", sys.executable, "-c", source, *arguments, **pipes)
    data = bytes(range(256)) * 1000
    assert job.process.communicate(data) == (data, ascii(arguments).encode())
    job.finish()
    assert python(space, "raise SystemExit(42)").finish(42) == ""
    python(space, "import os; os.kill(os.getpid(), 15)").finish(-15)
    assert {file.suffix for file in space.folder.iterdir()} == {".yaml", ".py", ".txt"}
    assert not list(space.folder.glob("robusttrain*"))


def test_each_signal_arrives_once_whether_sent_to_us_or_to_the_group(space):
    job = python(space, COUNTS_SIGNALS, "--restarts=1")
    job.wait_for_text("ready")
    sent = [(os.kill, 15), (os.killpg, 2), (os.kill, 10), (os.killpg, 1)]
    for send, number in sent:
        send(job.process.pid, number)
        job.wait_for_text(f"got {number}\n")
    os.kill(job.process.pid, 10)  # once this has arrived, so has any double of the others
    job.wait_for(lambda: job.output.count("got 10") == 2, "the last signal")
    (space.folder / "leave").touch()
    assert job.finish(7).split("\n") == [" ready", *(f"got {n}" for n in (15, 2, 10, 1, 10)), ""]


def test_the_job_keeps_the_terminal_and_gets_one_ctrl_c(space):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    takes_terminal = ["sh", "-c", f'exec 3<>{os.ttyname(theirs)}; exec "$@"', "sh"]
    job = python(space, COUNTS_SIGNALS, before=takes_terminal, **streams)
    with open(ours, "r+b", 0) as screen:
        assert screen.readline() == b"terminal ready\r\n"
        screen.write(b"\x03")
        assert screen.readline().endswith(b"got 2\r\n")
        os.kill(job.process.pid, signal.SIGUSR1)
        assert screen.readline() == b"got 10\r\n"
        (space.folder / "leave").touch()
        job.finish(7)
    os.close(theirs)


def test_the_job_inherits_what_it_would_without_us(space):
    source = "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; env | sort; umask"
    before = ["nohup", "sh", "-c", 'exec 7</dev/null; exec "$@"', "sh"]
    alone = space.launch([*before, "sh", "-c", source]).finish()
    watched = watch(space, "sh", "-c", source, before=before).finish()
    ours = r"(?m)^(PYTHONPATH|JOB_TAG|\w+_SOCKET_IFNAME|LC_CTYPE|robusttrain watch cannot).*\n"
    assert re.sub(ours, "", watched) == re.sub(ours, "", alone)


def test_an_existing_sitecustomize_still_runs_and_the_import_path_is_the_same(space):
    (space.folder / "site").mkdir()
    space.write("site/sitecustomize.py", "NAME = 'mine'")
    space.write("job.py", "import sys; print(sys.modules['sitecustomize'].NAME, sys.path)")
    env = {"PYTHONPATH": f"{space.folder / 'site'}:{os.environ['PYTHONPATH']}"}
    alone = space.launch([JOB_PYTHON, "job.py"], env=env).finish()
    assert (
        alone.startswith("mine") and watch(space, JOB_PYTHON, "job.py", env=env).finish() == alone
    )


def test_the_functions_that_it_replaces_behave_as_before(space):
    source = """
import os, pickle, sys
class Prompt:
    leave = sys.exit
assert all(pickle.loads(pickle.dumps(one)) is one for one in (sys.exit, os._exit, os.waitpid))
Prompt().leave(5)
"""
    assert python(space, source).finish(5) == ""


def test_a_job_that_is_at_work_is_never_sent_a_signal(space):
    """C code holds the GIL, so only a signal could get its stack. That could cut the call short."""
    source = """
import ctypes, subprocess
script = "for i in $(seq 50); do echo x; sleep 0.1; done > download"
with subprocess.Popen(script, shell=True):
    raise SystemExit(ctypes.PyDLL(None).sleep(5))
"""
    assert python(space, source, "--explain-after=2").finish(0) == ""


def test_what_enters_the_job_is_python_3_8_and_its_standard_library():
    for file in Path(injected.__file__).parent.glob("*.py"):
        tree = ast.parse(file.read_text(), feature_version=(3, 8))
        tree.body = [one for one in tree.body if "TYPE_CHECKING:" not in ast.unparse(one)]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", node.names[0].name)
                assert name in {*sys.stdlib_module_names, "sitecustomize"}


STUBBORN = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run("setsid env -i JOB_TAG=$JOB_TAG sleep 999 &", shell=True)
time.sleep(999)
"""


def test_nothing_is_ended_without_kill_after_and_it_says_when_the_job_moves_again(space):
    source = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n"
    work = "for _ in range(9999):\n    time.sleep(0.1)\n    if os.path.exists('end'): break\n"
    job = python(space, source + work, "--explain-after=1")
    job.wait_for(lambda: len(reports_in(job.output)) == 2, "a second report")
    (space.folder / "go").touch()
    job.wait_for_text("moving again")
    (space.folder / "end").touch()
    assert re.search(
        r"process \d+  stuck, in <module> at job.py:3.*moving again", job.finish(), re.S
    )


def test_kill_after_leaves_no_process_and_restarts_run_the_command_again(space):
    output = python(
        space, STUBBORN, "--kill-after=1", "--restarts=1", env=waits(survivor=1)
    ).finish(1)
    assert output.count("in <module> at job.py:5") == 2
    assert output.count("The command was stuck. Restarting (1 of 1).") == 1


def test_with_kill_after_even_our_own_death_leaves_no_process(space):
    job = python(space, STUBBORN, "--kill-after=999")
    job.wait_for(lambda: any(p.name() == "sleep" for p in job.processes()), "the daemon")
    job.process.kill()
    job.finish(-9)


def test_a_daemon_outlives_the_job_unless_kill_after_is_given(space):
    source = "import subprocess; print(subprocess.Popen(['sleep', '999']).pid)"
    job = python(space, source)
    assert job.process.wait() == 0 and psutil.Process(int(job.output)).name() == "sleep"
    output = python(space, source, "--kill-after=99", env=waits(interrupt=0.5)).finish()
    assert re.search(r"left behind: process \d+ \(sleep 999\)", output)


def test_a_script_that_outlasts_its_python_is_a_job_that_does_not_exit(space):
    script = f"{sys.executable} -c pass; sleep 999"
    output = watch(space, "--kill-after=2", "sh", "-c", script).finish(1)
    assert re.search(
        r"has not exited for \d s. Still there, and idle: process \d+ \(sleep 999", output
    )


@pytest.mark.parametrize(("restarts", "status", "runs"), [(0, 3, 1), (1, 3, 2), (5, 0, 3)])
def test_restarts_end_at_success_or_at_their_number(space, restarts, status, runs):
    source = "file = open('runs', 'a'); file.write('x'); raise SystemExit(3 * (file.tell() < 3))"
    output = python(space, source, f"--restarts={restarts}").finish(status)
    assert (space.folder / "runs").read_text() == "x" * runs
    assert output.count("exited with status 3. Restarting") == runs - 1


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ('exec "$@" -I job.py', "Python's flag -I keeps it out"),
        ('PYTHONPATH=. "$@" job.py; exit', "something replaced PYTHONPATH"),
        ("while [ ! -e go ]; do sleep 0.1; done", "no Python process of it has reported"),
    ],
)
def test_it_says_when_it_cannot_see_into_the_job_and_then_ends_nothing(space, script, said):
    space.write(
        "job.py", "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n"
    )
    words = ["--kill-after=0.5", "sh", "-c", script, "sh", sys.executable]
    job = watch(space, *words, env=waits(unseen=5))
    job.wait_for_text(said)
    (space.folder / "go").touch()
    assert job.finish().count("robusttrain watch cannot see into") == 1


def test_the_job_survives_the_loss_of_our_folder(space):
    source = """
import os, shutil, subprocess, sys, time
folder = os.environ["PYTHONPATH"].split(":")[0]
os.rename(folder, folder + "-gone")
shutil.rmtree(folder + "-gone")
time.sleep(3)
if not os.fork():
    sys.exit()
subprocess.run([sys.executable, "-c", "print('child')"], check=True)
"""
    said, child = python(space, source, "--kill-after=2").finish().splitlines()
    assert "cannot see into this job any longer" in said and child == "child"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "Name the command to watch"),
        (["--"], "Name the command to watch"),
        (["--kill-after", "5m", "--", "true"], "'5m' is not a number of seconds"),
        (["--explain-after", "nan", "true"], "not a number of seconds"),
        (["--explain-after=0", "true"], "not a number of seconds"),
        (["--restarts=-1", "true"], "not a whole number"),
        (["--", "no-such-program"], "Cannot run 'no-such-program': No such file"),
        (["--", "./config.yaml"], "Permission denied"),
    ],
)
def test_a_bad_command_line(space, words, said):
    assert said in watch(space, *words).finish(2)
