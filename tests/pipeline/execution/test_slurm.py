import os
import subprocess
import sys

import pytest

import patchfold as pf
from tests.pipeline.helpers import (
    FAST_FLAGS,
    FAST_SETTINGS,
    assert_same_embedding,
    count_written_chunks,
    save_many_chunk_input,
    wait_until,
)

pytestmark = pytest.mark.skipif(
    "PATCHFOLD_TEST_SLURM" not in os.environ, reason="needs the Slurm that scripts/with_slurm.sh starts"
)


def list_running_jobs():
    command = ["squeue", "--noheader", "--states=RUNNING", "--name=patchfold", "--format=%i"]
    return subprocess.check_output(command, text=True).split()


def test_slurm_script_replaces_canceled_jobs(tmp_path, pytestconfig):
    source, output_path = save_many_chunk_input(tmp_path / "in.zarr"), tmp_path / "out.zarr"
    script = [sys.executable, pytestconfig.rootpath / "scripts/embed_on_slurm.py", "--interface", "lo"]
    job_flags = ["--jobs", "1", "--cores", "1", "--job-memory", "2GB", "--walltime", "00:05:00"]
    with subprocess.Popen(
        [*script, *job_flags, "--", source, "-o", output_path, *FAST_FLAGS], cwd=tmp_path
    ) as process:
        try:
            wait_until(lambda: count_written_chunks(output_path) or process.poll() is not None)
            subprocess.run(["scancel", *list_running_jobs()], check=True)
            assert process.wait(120) == 0
        finally:
            process.terminate()
    assert len(list(tmp_path.glob("slurm-logs/*.err"))) > 1
    assert pf.open(output_path).verify() == []
    assert_same_embedding(
        pf.open(output_path).embedding, pf.embed(source, tmp_path / "local.zarr", **FAST_SETTINGS).embedding
    )
