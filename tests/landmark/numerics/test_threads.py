import threading

import pytest
from threadpoolctl import threadpool_info

from patchfold.landmark.numerics.threads import parallel_map, use_threads


def test_overlapping_contexts_restore_blas_thread_count():
    second_entered, first_exited = threading.Event(), threading.Event()

    def run_second_context():
        with use_threads(1):
            second_entered.set()
            first_exited.wait()

    initial_info, thread = threadpool_info(), threading.Thread(target=run_second_context)
    with use_threads(1):
        thread.start()
        second_entered.wait()
    blas_thread_counts = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    first_exited.set()
    thread.join()
    assert blas_thread_counts == {1}
    assert threadpool_info() == initial_info


@pytest.mark.parametrize("n_threads", [1, 3])
def test_parallel_map_preserves_order_and_propagates_errors(n_threads):
    with use_threads(n_threads):
        assert parallel_map(lambda n: sum(parallel_map(abs, range(n))), range(50)) == [
            n * (n - 1) // 2 for n in range(50)
        ]
        with pytest.raises(ZeroDivisionError):
            parallel_map(lambda n: 1 / (n - 20), range(50))
