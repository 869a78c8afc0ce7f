"""A run on a real Slurm of one node, which this test starts. It needs root, slurmctld, slurmd and slurm-client."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import mechuq
from mechuq.runs.slurm import submit
from tests import tiny

CONFIGURATION = """
ClusterName=drill
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=2
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=high Nodes=ALL PriorityTier=2
"""
METHODS, EXAMPLES = "dud,ln_entropy", 110


def shell(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    if not shutil.which("slurmd") or os.geteuid():
        pytest.skip("needs Slurm's daemons, and root")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, ports=[free_port(), free_port()]))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    daemons = [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        wait_until(lambda: "idle" in shell("sinfo", "-h", "-o", "%T"), 30)
        yield
    finally:
        subprocess.run(["scancel", "--user=root"], check=False)
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


@pytest.mark.usefixtures("slurm")
def test_a_job_gets_cores_and_memory_and_plans_by_them(tmp_path, monkeypatch):
    def work(shard):
        import torch

        from mechuq.model.device import total_memory

        print("found", total_memory() // 2**20, torch.get_num_threads(), os.environ["OMP_NUM_THREADS"])

    monkeypatch.delenv("OMP_NUM_THREADS")
    (job,) = submit(work, 1, tmp_path, {})
    wait_until(lambda: not shell("squeue", "-h"))
    assert re.search(r"found 6000 [12] 2", job.stdout()), job.stderr()


@pytest.mark.usefixtures("slurm")
def test_an_array_survives_preemption_and_the_time_limit(tmp_path):
    model, out = tiny.save(tmp_path / "model"), tmp_path / "my run"
    logs = tmp_path / "my run-slurm"
    options = ["--model", model, "--data", "demo", "--out", out, "--methods", METHODS, "--limit", EXAMPLES]
    options += ["--slurm", "--shards", 2, "--sbatch", "cpus-per-task=1", "--sbatch", "mem=3G"]  # both at once
    job = shell(sys.executable, "-m", "mechuq", "run", *options).split()[2].rstrip(",")

    def starts():
        """How often a task has begun to answer."""
        return sum(log.read_text().count("?answer/s") for log in logs.glob("*.err"))

    def queue():
        return shell("squeue", "-h", "-j", job, "-o", "%T").split()

    def has_answered():
        return any(re.search(r"\| [1-9]\d*/\d+ .*answer", log.read_text()) for log in logs.glob("*.err"))

    wait_until(lambda: starts() >= 2 and has_answered())
    shell("scancel", "--signal=USR2", job)  # as Slurm warns a job that is near its time limit
    wait_until(lambda: set(queue()) == {"PENDING"})
    assert 0 < len(mechuq.open_run(out)) < EXAMPLES

    before = starts()
    wait_until(lambda: starts() > before and queue() == ["RUNNING"] * 2)
    shell("srun", "--partition=high", "--cpus-per-task=2", "true")
    assert len(mechuq.open_run(out)) < EXAMPLES and "PREEMPTION" in "".join(
        map(type(logs).read_text, logs.glob("*.err"))
    )
    wait_until(lambda: not queue())
    assert all("on cpu, in float32" in log.read_text() for log in logs.glob("*.err"))

    found = mechuq.open_run(out)
    expected = mechuq.run(mechuq.load(model), "demo", tmp_path / "whole", METHODS, limit=EXAMPLES, progress=False)
    assert found.table[["id", "answer"]].equals(expected.table[["id", "answer"]])
    np.testing.assert_allclose(found.features("dud"), expected.features("dud"), atol=1e-3)
    np.testing.assert_allclose(found.table["ln_entropy"], expected.table["ln_entropy"], atol=1e-3)
