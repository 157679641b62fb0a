import pytest
import torch

from tests.support import SCHEMA, build_random_buffer, build_tiny_ranker
from unirank.data.synthetic import write_random_dataset
from unirank.distributed import DistributedContext
from unirank.models.registry import MODELS, load_model_class
from unirank.storage import Location
from unirank.training.checkpoint import CheckpointConfig
from unirank.training.checks import randomize_weights
from unirank.training.events import Progress
from unirank.training.loop import fit
from unirank.training.ranker import Ranker
from unirank.training.recipe import Recipe
from unirank.training.step import Learner
from unirank.training.threaded_step import ThreadedLearner, choose_thread_count


@pytest.mark.parametrize("model", MODELS)
def test_threaded_learner_matches_learner_for_every_model(model):
    small_settings = {"width": 8, "length": 12, "embedding_width": 4}
    names = load_model_class(model).settings_type.get_names()
    settings = {name: value for name, value in small_settings.items() if name in names} | {"precision": "float32"}

    def train_weights(learner_type, *arguments):
        ranker, buffer = Ranker(Recipe.resolve(model, settings, 0), SCHEMA).double(), build_random_buffer(SCHEMA)
        randomize_weights(ranker.model)
        learner = learner_type(ranker, DistributedContext(), *arguments)
        for step in (1, 2):
            ranker.model.begin_update(step, 2)
            chunks = torch.arange(step, step + 12).chunk(3)
            learner.update([buffer.gather_batch(rows, ranker.model.layout.length) for rows in chunks], 12, 12)
        return ranker.state_dict()

    torch.testing.assert_close(train_weights(ThreadedLearner, 2), train_weights(Learner), rtol=1e-6, atol=1e-8)


def test_fit_divides_micro_batches_evenly_among_threads(tmp_path, set_threads):
    set_threads(2)
    dataset, events = write_random_dataset(tmp_path, SCHEMA, blocks=1, users=6, user_events=40), []

    def record_event(event):
        events.append(event)
        return True

    outcome = fit(build_tiny_ranker(batch_size=12, micro_batch=4), dataset.manifest, dataset.read, record_event)
    assert (events[0].micro_batch, outcome.state, outcome.worker_samples) == (3, "finished", [192])


def test_threaded_run_resumes_exactly(tmp_path, set_threads):
    set_threads(2)
    dataset = write_random_dataset(tmp_path / "blocks", SCHEMA, blocks=1, users=6, user_events=40)
    checkpoints = CheckpointConfig(Location.from_path(tmp_path / "checkpoints"))

    def run_training(pause_after, **options):
        def should_continue(event):
            return not (isinstance(event, Progress) and event.step > pause_after)

        # UniMixer's temperature is a buffer that the replicas share.
        ranker = build_tiny_ranker("unimixer", batch_size=16, micro_batch=5)
        return fit(ranker, dataset.manifest, dataset.read, should_continue, **options).state, ranker.state_dict()

    assert run_training(2, checkpoints=checkpoints)[0] == "stopped"
    torch.testing.assert_close(run_training(99, checkpoints=checkpoints)[1], run_training(99)[1], rtol=0, atol=0)


def test_choose_thread_count_is_one_with_dropout():
    assert [choose_thread_count(build_tiny_ranker(dropout=dropout).recipe, 2, 1000) for dropout in (0, 0.1)] == [2, 1]


def test_choose_thread_count_is_one_for_large_gradients():
    cases = [(2, 30_000_000), (4, 30_000_000), (4, 10_000_000), (2, 80_000_000)]
    assert [choose_thread_count(build_tiny_ranker().recipe, *case) for case in cases] == [2, 1, 4, 1]
