import dataclasses

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from unirank.data.batches import Buffer
from unirank.data.blocks import NEVER, Block, get_column
from unirank.data.schema import Field, Schema, Task
from unirank.data.synthetic import build_random_block
from unirank.training.hardware import CPU

DELAYED_SCHEMA = Schema(
    (Field("user_id", 9),), (), (Field("item_id", 200),), (Task("click"), Task("buy", delayed=True))
)
IMMEDIATE_SCHEMA = dataclasses.replace(DELAYED_SCHEMA, tasks=(Task("click"), Task("buy")))

EVENT = st.tuples(
    st.integers(0, 6), st.integers(0, 3), st.none() | st.integers(0, 4)
)  # time, label mask, purchase delay
USERS = st.lists(st.lists(EVENT, min_size=1, max_size=9), min_size=1, max_size=4)


def build_block(schema, users, first_item, simultaneous_visible=False):
    events = [event for user in users for event in user]
    return Block.build(
        schema,
        codes={"user_id": np.arange(1, len(users) + 1), "item_id": np.arange(len(events)) + first_item},
        user_hash=np.arange(len(users)),
        user_events=np.array([len(user) for user in users]),
        time=np.array([time for time, _, _ in events]),
        labels=np.array([labels for _, labels, _ in events]),
        split=np.zeros(len(events)),
        outcome_times={"buy": np.array([NEVER if delay is None else time + delay for time, _, delay in events])},
        history_end=np.arange(len(events)) if simultaneous_visible else None,
    )


@given(st.lists(USERS, min_size=1, max_size=3), st.integers(0, 5), st.booleans(), st.booleans(), st.data())
def test_gather_batch_matches_reference_histories(blocks, length, delayed, simultaneous_visible, data):
    schema = DELAYED_SCHEMA if delayed else IMMEDIATE_SCHEMA
    blocks = [[sorted(user, key=lambda event: event[0]) for user in users] for users in blocks]
    built_blocks, expected = [], []
    for users in blocks:
        built_blocks.append(build_block(schema, users, len(expected) + 1, simultaneous_visible=simultaneous_visible))
        for user_code, user in enumerate(users, start=1):
            first_item = len(expected) + 1
            for index, (sample_time, labels, _) in enumerate(user):
                window = []
                for earlier_index, (time, label_mask, delay) in enumerate(user[:index]):
                    if delayed:
                        label_mask = label_mask & 1 | 2 * (delay is not None and time + delay < sample_time)
                    if time < sample_time or simultaneous_visible:
                        window.append([first_item + earlier_index, label_mask + 1])
                window = ([[0, 0]] * length + window)[len(window) :]
                expected.append(([user_code], [first_item + index, 0], window, [labels & 1, labels >> 1]))

    rows = data.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, max_size=12))
    batch = Buffer(built_blocks, schema, CPU).gather_batch(torch.tensor(rows), length)
    tensors = (batch.request, batch.target, batch.events[batch.history], batch.labels)
    assert list(zip(*(tensor.tolist() for tensor in tensors), strict=True)) == [expected[row] for row in rows]
    # `events` holds each event of a history once, and no other event.
    assert len(batch.events) == len({(0, 0), *(tuple(slot) for row in rows for slot in expected[row][2])})


def test_gather_batch_keeps_schema_order_of_per_event_user_fields():
    user = (Field("user_id", 9, per_event=True), Field("tags", 9, slots=2), Field("plan", 9, 2, True), Field("age", 9))
    schema = dataclasses.replace(IMMEDIATE_SCHEMA, user=user, context=(Field("hour", 9),))
    per_user = {"tags": [[1, 2], [3, 0]], "age": [4, 5]}
    per_event = {"user_id": [1, 2, 3], "plan": [[6, 0], [7, 8], [8, 0]], "hour": [3, 2, 1], "item_id": [1, 1, 1]}
    block = Block.build(
        schema,
        codes={name: np.array(codes) for name, codes in (per_user | per_event).items()},
        user_hash=np.arange(2),
        user_events=np.array([2, 1]),
        **dict.fromkeys(("time", "labels", "split"), np.zeros(3)),
    )
    request = Buffer([block], schema, CPU).gather_batch(torch.tensor([2, 0, 1]), 2).request
    assert request.tolist() == [[3, 3, 0, 8, 0, 5, 1], [1, 1, 2, 6, 0, 4, 3], [2, 1, 2, 7, 8, 4, 2]]


def test_gather_batch_supports_schema_without_profile_fields():
    schema = dataclasses.replace(IMMEDIATE_SCHEMA, user=(Field("user_id", 9, per_event=True),))
    block = build_random_block(schema, np.array([3, 2]))
    request = Buffer([block], schema, CPU).gather_batch(torch.arange(5), 2).request
    assert request.flatten().tolist() == get_column(block.events, "field:user_id").tolist()


def build_single_user_block(schema, time, labels, **columns):
    return Block.build(
        schema,
        codes={"user_id": np.array([1]), "item_id": 1 + np.arange(len(time))},
        user_hash=np.zeros(1),
        user_events=np.array([len(time)]),
        time=np.array(time),
        labels=np.array(labels),
        split=np.zeros(len(time)),
        **columns,
    )


def test_gather_batch_multiplies_weights_and_keeps_uncounted_labels_in_histories():
    tasks = (Task("click", weight=2), Task("buy", weight=0.5, partial=True))
    schema = dataclasses.replace(IMMEDIATE_SCHEMA, tasks=tasks, weighted=True)
    block = build_single_user_block(
        schema, [0, 1, 2], [2, 3, 0], counted=np.array([1, 3, 1]), weights=np.array([1, 3, 0.25])
    )
    batch = Buffer([block], schema, CPU).gather_batch(torch.arange(3), 2)
    assert batch.weights.tolist() == [[2, 0], [6, 1.5], [0.5, 0]]
    assert batch.labels.tolist() == [[0, 1], [1, 1], [0, 0]]
    assert batch.events[batch.history[2], -1].tolist() == [3, 4]


def test_sampled_negatives_follow_their_positive_and_stay_out_of_histories():
    schema = dataclasses.replace(DELAYED_SCHEMA, sampled_negatives=True)
    block = build_single_user_block(
        schema,
        time=[10, 20, 30, 10, 10, 20, 20, 30, 30],
        labels=[3, 1, 1, *[0] * 6],
        history_end=np.array([0, 1, 2, 0, 0, 1, 1, 2, 2]),
        outcome_times={"buy": np.array([25, *[NEVER] * 8])},
    )
    buffer = Buffer([block], schema, CPU)
    batch = buffer.gather_batch(buffer.get_training_rows(np.arange(9)), 2)
    assert batch.target[:, 0].tolist() == [1, 4, 5, 2, 6, 7, 3, 8, 9]
    histories = [[[0, 0], [0, 0]], [[0, 0], [1, 2]], [[1, 4], [2, 2]]]
    assert batch.events[batch.history].tolist() == [history for history in histories for _ in range(3)]


def test_gather_batch_resolves_delayed_labels_at_each_sample_time():
    outcome_times = {"buy": np.array([25, NEVER, NEVER, NEVER])}
    block = build_single_user_block(
        DELAYED_SCHEMA, [10, 30, 20, 40], [2, 0, 0, 0], history_end=np.array([0, 1, 1, 1]), outcome_times=outcome_times
    )
    batch = Buffer([block], DELAYED_SCHEMA, CPU).gather_batch(torch.tensor([1, 2, 3]), 1)
    assert batch.events[batch.history, -1].flatten().tolist() == [3, 1, 3]


def test_action_codes_cover_only_label_patterns():
    schema = dataclasses.replace(IMMEDIATE_SCHEMA, label_patterns=(0, 1, 3))
    block = build_block(schema, [[(0, 3, None), (1, 0, None), (2, 1, None), (3, 0, None)]], 1)
    batch = Buffer([block], schema, CPU).gather_batch(torch.tensor([3]), 3)
    assert batch.events[batch.history][0, :, 1].tolist() == [3, 1, 2]
    assert schema.event_fields[-1].size == 4
