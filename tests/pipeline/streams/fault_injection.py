"""Fault injection script: `python -m MODULE FAULT DIRECTORY COMMAND...` interrupts COMMAND at each write in turn.

FAULT is "kill" (SIGKILL) or "full" (ENOSPC). Each attempt runs in a forked process, on its own copy DIRECTORY-n.
An audit hook intercepts every file operation. DIRECTORY-complete holds the result of an uninterrupted run.
"""

import errno
import os
import shutil
import signal
import sys
from itertools import count

from tests.pipeline.helpers import run_cli

UNINTERRUPTED_EXIT_CODE = 99


def run_with_fault(fault, directory, command, failing_write):
    """Run `command` in `directory`, inject `fault` from write number `failing_write` on, and return an exit code."""
    write_counter, root = count(1), os.path.realpath(directory)

    def audit_hook(event, arguments):
        opens_for_writing = (
            event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if not (opens_for_writing or event == "os.rename" or (event == "os.remove" and fault == "kill")):
            return
        if fault == "kill" and event != "os.rename" and ".turns" in str(arguments[0]):
            return  # a kill at this file's rename leaves the same store, with more to clean up
        if str(arguments[0]).startswith(root) and next(write_counter) >= failing_write:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.chdir(directory)
    sys.addaudithook(audit_hook)
    result = run_cli(*command)
    if next(write_counter) <= failing_write:
        return UNINTERRUPTED_EXIT_CODE
    return 0 if "No space left" in result.stderr or result.exit_code == 0 else 1


def main(fault, directory, *command):
    os.fsync = lambda descriptor: None  # fsync matters only on power loss, and dominates the run time
    os.chdir(shutil.copytree(directory, f"{directory}-complete"))
    assert run_cli(*command).exit_code == 0
    for failing_write in count(1):
        directory_copy = shutil.copytree(directory, f"{directory}-{failing_write}")
        if (child_pid := os.fork()) == 0:
            os._exit(run_with_fault(fault, directory_copy, command, failing_write))
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        if exit_code == UNINTERRUPTED_EXIT_CODE:
            shutil.rmtree(directory_copy)
            break
        assert exit_code == (-signal.SIGKILL if fault == "kill" else 0), (
            f"step {failing_write} ended with {exit_code}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
