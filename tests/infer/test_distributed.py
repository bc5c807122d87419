import os
import subprocess
import sys

import pytest

import pyro_localw2 as lw

WORKER = """
import os, sys, torch, pyro_localw2 as lw
from conftest import line_data, line_model
from pyro_localw2.infer import training

folder, rank, die_at = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
group = f"file://{folder}/group{die_at}"
torch.distributed.init_process_group("gloo", group, rank=rank, world_size=2)
step = training.step

def mortal(task, self):
    if rank == 1 and len(self.losses) == die_at:
        os._exit(9)
    if rank == 0 and not hasattr(self, "began"):
        self.began = print("began at", len(self.losses))
    step(task, self)

training.step = mortal
fit = lw.fit(line_model, line_data()[0], seed=0, steps=300, progress=False, distributed=True,
             checkpoint=f"{folder}/checkpoint")
fit.save(f"{folder}/rank{rank}.fit")
"""


def job(folder, die_at):
    here = os.path.dirname(os.path.dirname(__file__))
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-c", WORKER, str(folder), str(r), str(die_at)] for r in (0, 1)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen(command, cwd=here, env=env, **pipes) for command in commands]
    try:
        return [(rank.communicate(timeout=240)[0], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_killed_rank_ends_the_job_which_resumes_to_the_population_of_one_rank(tmp_path, fitted):
    (_, survivor), (_, killed) = job(tmp_path, die_at=120)
    assert (survivor, killed) == (1, 9)
    (output, first), (_, second) = job(tmp_path, die_at=-1)
    assert (first, second) == (0, 0), output
    assert "began at 100" in output
    both = [lw.load(tmp_path / f"rank{rank}.fit") for rank in (0, 1)]
    assert both[0].summary().equals(both[1].summary())
    assert both[0].subjects == 120
    for name in ("a", "b"):
        assert lw.scaled_error(fitted.sample(9000)[name], both[0].sample(9000)[name]) < 0.02
