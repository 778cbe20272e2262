"""Embed on a Slurm cluster: start Dask workers as Slurm jobs, and run `patchfold embed` on them.

    python scripts/embed_on_slurm.py --jobs 20 --cores 16 --job-memory 32GB --interface ib0 \\
        -- /data/rows.zarr -o /data/map.zarr --memory 16GB

Arguments after `--` are passed to `patchfold embed`. The fit runs in this process. If a time limit terminates it,
the same command resumes the run. Jobs that exit early are replaced until the run completes.
"""

import argparse
import os
import sys

from dask_jobqueue import SLURMCluster

from patchfold.cli import main as patchfold


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--interface",
        required=True,
        help="the cluster's network interface, such as ib0. Dask trusts every host that can connect to it",
    )
    parser.add_argument("--jobs", type=int, default=4, help="Slurm jobs, each one worker process")
    parser.add_argument("--cores", type=int, default=8, help="cores per job")
    parser.add_argument("--job-memory", default="8GB", help="memory per job")
    parser.add_argument("--walltime", default="01:00:00", help="time limit of a job")
    parser.add_argument("--queue", help="the Slurm partition")
    parser.add_argument("--account", help="the Slurm account to charge")
    parser.add_argument("--logs", default="slurm-logs", help="the directory for the job logs")
    parser.add_argument("embed", nargs="+", metavar="ARGUMENT", help="the arguments of `patchfold embed`")
    options = parser.parse_args()

    with SLURMCluster(
        job_name="patchfold",
        queue=options.queue,
        account=options.account,
        walltime=options.walltime,
        cores=options.cores,
        processes=1,  # the kernels release the GIL, so a job's threads can share one copy of the model
        memory=options.job_memory,
        interface=options.interface,
        python=sys.executable,
        log_directory=os.path.abspath(options.logs),
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--no-dashboard"],
    ) as cluster:
        cluster.adapt(minimum_jobs=options.jobs, maximum_jobs=options.jobs)
        patchfold(["embed", *options.embed, "--scheduler", cluster.scheduler_address], prog_name="patchfold")


if __name__ == "__main__":
    main()
