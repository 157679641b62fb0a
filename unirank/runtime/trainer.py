"""Running a job on Ray Train workers."""

import ipaddress
import logging
import tempfile
import uuid
from functools import partial
from pathlib import Path

import ray.train
import ray.util
from ray.train.torch import TorchConfig

from unirank.runtime._ray_compat import build_file_rendezvous_config, build_torch_trainer, get_health_check_failure
from unirank.runtime.failures import Failure
from unirank.runtime.jobs import Job, run_job
from unirank.runtime.rpc import WaitingForResources
from unirank.storage import wrap_storage_errors

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1


def run_with_trainer(job: Job) -> None:
    """Run `job` in a `TorchTrainer` once its resources are available. Errors are sent to the driver as a `Failure`.

    Ray Train never retries the job. The study does, because it must record each restart and may change the job.
    """
    if not _wait_for_resources(job):
        return
    run_name, run_directory = f"trainer-{uuid.uuid4().hex[:8]}", job.checkpoints.directory
    with tempfile.TemporaryDirectory() as rendezvous_directory:
        backend = "nccl" if job.placement.gpu else "gloo"
        if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
            torch_config = build_file_rendezvous_config(backend, Path(rendezvous_directory) / "store")
        else:
            torch_config = TorchConfig(backend)
        try:
            with wrap_storage_errors(run_directory):
                build_torch_trainer(
                    partial(run_job, job),
                    torch_config=torch_config,
                    scaling_config=ray.train.ScalingConfig(
                        num_workers=job.placement.workers,
                        use_gpu=job.placement.gpu,
                        resources_per_worker=job.placement.worker_resources,
                    ),
                    run_config=ray.train.RunConfig(name=run_name, storage_path=str(run_directory)),
                ).fit()
        except ray.train.WorkerGroupError as error:
            # A worker that raised has already sent its `Failure`. Any other failed worker has died.
            logger.exception("The workers of trial %d failed.", job.trial_number)
            for worker_failure in error.worker_failures.values():
                if isinstance(cause := get_health_check_failure(worker_failure), ray.exceptions.OutOfMemoryError):
                    job.channel.send_request(job.trial_number, Failure.from_exception(cause))
        except Exception as error:
            failure = Failure.from_exception(getattr(error, "controller_failure", error))
            job.channel.send_request(job.trial_number, failure)


def _wait_for_resources(job: Job) -> bool:
    """Return True once the workers of `job` can be scheduled, or False if the study ends first.

    A trainer would wait too, but cannot be stopped while it does.
    """
    placement_group = ray.util.placement_group([job.placement.worker_resources] * job.placement.workers)
    try:
        while not placement_group.wait(_POLL_INTERVAL_SECONDS):
            if not job.channel.send_request(job.trial_number, WaitingForResources()):
                return False
        return True
    finally:
        ray.util.remove_placement_group(placement_group)
