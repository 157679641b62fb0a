from concurrent.futures import ThreadPoolExecutor

import torch

from unirank.data.threads import create_single_thread_executor


def test_single_thread_executor_keeps_thread_count_of_other_threads(set_threads):
    set_threads(2)
    with create_single_thread_executor() as single_thread_executor, ThreadPoolExecutor(1) as later_executor:
        thread_counts = [
            executor.submit(torch.get_num_threads).result() for executor in (single_thread_executor, later_executor)
        ]
    assert [*thread_counts, torch.get_num_threads()] == [1, 2, 2]
