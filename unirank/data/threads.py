"""Background threads that run torch operators without intra-op parallelism."""

from concurrent.futures import ThreadPoolExecutor

import torch


def create_single_thread_executor() -> ThreadPoolExecutor:
    """Return an executor with one thread, whose torch operators are single-threaded.

    With a second OpenMP thread pool in the process, OpenMP threads would sleep between operators instead of spinning.
    """
    thread_count, executor = torch.get_num_threads(), ThreadPoolExecutor(max_workers=1)
    executor.submit(torch.get_num_threads).result()  # the first call initializes the count, overriding an earlier one
    executor.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(thread_count)  # the count is per thread, but new threads inherit the last value set
    return executor
