import threading

import threadpoolctl

from svdjax.arrays import threads


def test_items_run_on_other_threads_and_come_back_in_order():
    with threadpoolctl.threadpool_limits(2, "blas"):
        result = list(threads.map_in_parallel(lambda k: (k, threading.get_ident()), range(20)))
    assert [k for k, _ in result] == list(range(20))
    assert threading.get_ident() not in {ident for _, ident in result}


def test_reserved_cores_hold_blas_to_one_thread_and_still_run_items_in_parallel():
    def get_blas_threads():
        result = threadpoolctl.threadpool_info()
        return {item["num_threads"] for item in result if item["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2, "blas"):
        with threads.reserve_cores():
            assert get_blas_threads() == {1}
            identities = set(threads.map_in_parallel(lambda _: threading.get_ident(), range(20)))
        assert get_blas_threads() == {2}
    assert threading.get_ident() not in identities
