"""The manual's sbatch script, on a real Slurm of two machines on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from relay import free_port
from support import ROOT, commanded

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("slurmd") or os.getuid() != 0,
        reason="needs root, and Debian's slurmctld, slurmd and slurm-client",
    ),
]

CONFIG = """
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny
DebugFlags=NO_CONF_HASH
SlurmUser=root
SlurmdUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdPort={ports[1]}
NodeName={machines[0]} NodeAddr=127.0.0.2
NodeName={machines[1]} NodeAddr=127.0.0.3
PartitionName=all Nodes=ALL Default=YES
"""
# As host names, these numbers resolve to 127.0.0.2 and 127.0.0.3.
MACHINES = "2130706434", "2130706435"
SHORT = ["quickstart", "max_duration=60ba", "eval_loader=null", "model.d_model=16"]


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("slurm")
    facts = {"host": socket.gethostname().partition(".")[0], "ports": [free_port() for _ in range(2)]}
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, machines=MACHINES, **facts))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    # Each machine listens on its own address alone. srun must not, since it is called back at 127.0.0.1.
    (own := folder / "machine.conf").write_text((folder / "slurm.conf").read_text().replace("Any", "Any,NoInAddrAny"))
    as_named = (["unshare", "--uts", "sh", "-c", f"hostname {name} && exec slurmd -D -f {own}"] for name in MACHINES)
    commands = ["slurmctld", "-D"], *as_named
    daemons = [subprocess.Popen(command) for command in commands]
    yield
    subprocess.run(["scancel", "--partition", "all"], timeout=30)
    # Time for the job's own processes to be ended.
    time.sleep(2)
    for daemon in daemons:
        daemon.kill()
        daemon.wait()


def wait_until(condition, log):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)


def test_a_job_saves_on_its_signal_is_requeued_and_ends_on_one_ranks_hash(tmp_path, slurm, monkeypatch):
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/checkpoints-and-machines.md").read_text(), re.DOTALL)[1]
    script = re.sub(r".*--gpus.*\n", "", script).replace("node=8", "node=1").replace("run.yaml", " ".join(SHORT))
    script = script.replace("\nsrun", f"\nSLURM_CONF={os.environ['SLURM_CONF']} srun")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    (log := tmp_path / "log.txt").touch()
    job = subprocess.check_output(["sbatch", "--parsable", "--output", log], input=script, text=True, cwd=tmp_path)
    wait_until((tmp_path / "runs/quickstart/config.yaml").exists, log)
    subprocess.run(["scancel", "--signal=USR1", job.strip()], check=True)
    wait_until(lambda: "weights hash" in log.read_text(), log)
    said = log.read_text()
    assert re.search(r"saved and stopped.* from step (\d+)\..*Resuming from step \1 ", said, re.DOTALL)
    assert re.search(r"weights hash: \w+", said)[0] in commanded(tmp_path, "train", *SHORT, "run_name=one")
