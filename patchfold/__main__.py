"""The entry point of the command-line process."""

import atexit
import gc


def run() -> None:
    # The libraries allocate many long-lived objects. Scanning them for reference cycles, during the imports
    # and again at exit, would take a quarter of a short run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    from patchfold.cli import INTERRUPTED_MESSAGE, main
    from patchfold.pipeline.execution.signals import install_signal_watchdog

    install_signal_watchdog(f"Error: {INTERRUPTED_MESSAGE}")
    main(prog_name="patchfold")


if __name__ == "__main__":
    run()
