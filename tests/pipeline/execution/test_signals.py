import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import patchfold as pf
from tests.pipeline.helpers import (
    FAST_FLAGS,
    FAST_SETTINGS,
    count_written_chunks,
    make_swiss_roll_rows,
    read_files,
    save_many_chunk_input,
    wait_until,
)


def test_run_resumes_to_same_store_after_each_signal(tmp_path):
    source, output_path = save_many_chunk_input(tmp_path / "in.zarr"), tmp_path / "out.zarr"
    command = [
        sys.executable,
        "-m",
        "patchfold",
        "embed",
        source,
        "-o",
        output_path,
        "--workers",
        "1",
        *FAST_FLAGS,
    ]
    for signal_number, exit_code in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        initial_count = count_written_chunks(output_path)
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, preexec_fn=_restore_sigint
        ) as process:
            wait_until(
                lambda: count_written_chunks(output_path) > initial_count or process.poll() is not None  # noqa: B023
            )
            process.send_signal(signal_number)
            messages = process.communicate(timeout=60)[1]
        assert process.returncode == exit_code and "Traceback" not in messages
        assert signal_number == signal.SIGKILL or "again to resume" in messages
        with pytest.raises(pf.PatchfoldError, match="unfinished"):
            pf.open(output_path)
    assert read_files(pf.embed(source, output_path, **FAST_SETTINGS)) == read_files(
        pf.embed(source, tmp_path / "b", **FAST_SETTINGS, workers=1)
    )


BLOCKING_SCRIPT = """
import hashlib, patchfold.pipeline.embed as run, patchfold.pipeline.execution.signals as interrupts
from patchfold.__main__ import run as main
interrupts.GRACE_SECONDS = 0.1
run.scan = lambda *_, **__: (print(flush=True), hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1))
main()
"""


def test_sigterm_stops_run_blocked_in_compiled_code(tmp_path):
    np.save(tmp_path / "rows.npy", make_swiss_roll_rows(100))
    command = [sys.executable, "-c", BLOCKING_SCRIPT, "embed", tmp_path / "rows.npy", "-o", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            time.sleep(0.1)
            process.terminate()
            assert "again to resume" in process.communicate(timeout=60)[1] and process.returncode == 143
        finally:
            process.kill()
    assert len(pf.embed(tmp_path / "rows.npy", tmp_path / "out")) == 100


def _restore_sigint():
    """Restore the default SIGINT handler: a shell's background jobs inherit SIG_IGN."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
