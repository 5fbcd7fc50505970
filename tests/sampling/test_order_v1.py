from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from paimon_video.sampling.lanes import Lanes
from paimon_video.sampling.order_v1 import EpochOrder, Stage

small = st.integers(1, 9)
lanes = st.builds(Lanes, small, small, small, st.integers(1, 30))


@st.composite
def epochs(draw):
    counts = draw(st.lists(st.integers(0, 25), min_size=1, max_size=8).filter(any))
    shuffle = draw(st.sampled_from([False, True, "local"]))
    stage = st.builds(
        Stage,
        st.integers(1, 5),
        small,
        st.just(False),
        lanes if shuffle == "local" else st.none(),
        st.integers(0, 4),
    )
    order = EpochOrder(np.cumsum(counts), shuffle, draw(st.integers(0, 2**70)), draw(small))
    return order, sum(counts), draw(st.lists(stage, min_size=1, max_size=4))


@settings(max_examples=100)
@given(epochs())
def test_any_history_of_world_sizes_covers_the_epoch_with_padding_only_to_even_out(epoch):
    order, total, stages = epoch
    seen, padding = Counter(), 0
    for number, stage in enumerate(stages, 1):
        shares = [order.share(stages[:number], rank).samples for rank in range(stage.world_size)]
        left = total - len(seen)
        assert {len(share) for share in shares} == {-(-left // stage.world_size)}
        assert not set(seen) & {sample for share in shares for sample in share}
        taken = None if number == len(stages) else stage.batches * stage.batch_size
        for share in shares:
            seen.update(share[:taken].tolist())
        padding += -left % stage.world_size
    assert set(seen) == set(range(total))
    assert seen.total() - total <= padding


def test_orders_never_change_because_checkpoints_depend_on_them():
    ends = np.array([7, 12, 24])
    uniform = [Stage(2, 2, False, None, 2), Stage(1, 4, False, None)]
    local = [Stage(2, 2, False, Lanes(3, 4, 2, 5), 2), Stage(1, 4, False, Lanes(2, 4, 3, 5))]
    assert EpochOrder(ends, True, 3, 1).share(uniform, 0).samples.tolist() == [
        6,
        9,
        18,
        15,
        7,
        13,
        10,
        5,
        23,
        17,
        8,
        11,
        0,
        3,
        4,
        12,
    ]
    assert EpochOrder(ends, "local", 3, 1).share(local, 0).samples.tolist() == [
        3,
        0,
        2,
        4,
        5,
        21,
        8,
        20,
        14,
        6,
        23,
        15,
        10,
        16,
        9,
        17,
    ]
