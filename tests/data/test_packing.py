import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.data.batching import MAX_KEY_COPIES, Work, one_by_one, split_batch
from megarl.data.packing import context_share, pack
from megarl.data.prefixes import count_rows
from megarl.errors import InputError
from megarl.images import ImageKey, image_keys
from megarl.sample import Sample
from megarl.trajectory import Routes

NO_BUNDLES = st.none()


@st.composite
def batches(draw, bundles=NO_BUNDLES):
    tokens = st.sampled_from([0, 1, 256, 1 << 30])  # few, so that prefixes are shared by chance
    batch = []
    for _ in range(draw(st.integers(0, 6))):
        prompt = draw(st.lists(tokens, min_size=1, max_size=9))
        for _ in range(draw(st.integers(1, 5))):
            steps = draw(st.lists(st.tuples(tokens, st.booleans()), max_size=9))
            batch.append(Sample(prompt, [t for t, _ in steps], [s for _, s in steps], bundle=draw(bundles)))
    return draw(st.permutations(batch))


def visible_rows(part):
    """For each row, the rows that it attends to."""
    segments = zip(part.query_lengths, np.split(part.key_rows, np.cumsum(part.key_lengths)), strict=False)
    return [keys[: len(keys) - queries + 1 + i] for queries, keys in segments for i in range(queries)]


@given(batches(), st.integers(1, 4))
def test_each_sampled_token_is_predicted_from_exactly_its_own_history(batch, multiple):
    packed = pack(batch, multiple)
    assert len(packed.tokens) and len(packed.tokens) % multiple == 0
    visible = visible_rows(packed)
    assert [rows[-1] for rows in visible] == list(range(len(packed.tokens)))

    expected = [([*t.prompt, *t.response[:i]], t.response[i]) for t in packed.samples for i in np.flatnonzero(t.mask)]
    for prediction, (history, token) in zip(packed.predictions, expected, strict=True):
        row, label = packed.predictors[prediction], packed.labels[prediction]
        assert (packed.tokens[visible[row]].tolist(), label) == (history, token)
        assert packed.positions[visible[row]].tolist() == list(range(len(history)))
    assert set(packed.samples) == set(batch)


@given(batches())
def test_each_distinct_prefix_is_one_row_and_each_distinct_prediction_is_made_once(batch):
    inputs = [(*s.prompt, *s.response[:-1]) for s in batch]
    prefixes = {tokens[:length] for tokens in inputs for length in range(1, len(tokens) + 1)}
    predictions = {(*s.prompt, *s.response[: i + 1]) for s in batch for i in np.flatnonzero(s.mask)}
    packed = pack(batch, 1)
    assert (packed.real_rows, count_rows(batch), len(packed.labels)) == (len(prefixes), len(prefixes), len(predictions))


def test_replayed_samples_share_only_a_prompt_whose_experts_are_the_same():
    def replayed(digest):
        return Sample(range(10), range(6)).with_fields(routes=(Routes(opening=digest),))

    assert pack([replayed(b"a"), replayed(b"b"), replayed(b"a")], 1).real_rows == 2 * 10 + 3 * 5


@given(batches(), st.integers(1, 5))
def test_context_ranks_share_the_rows_equally_and_each_row_sees_what_it_saw(batch, ranks):
    packed = pack(batch, ranks)
    shares, whole = [context_share(packed, rank, ranks) for rank in range(ranks)], visible_rows(packed)
    gathered = np.concatenate([share.rows for share in shares])
    assert sorted(gathered) == list(range(len(packed.tokens))) and len({len(share.rows) for share in shares}) == 1
    assert sorted(np.concatenate([share.places for share in shares])) == list(range(len(packed.labels)))
    for share in shares:
        assert [gathered[keys].tolist() for keys in visible_rows(share)] == [whole[row].tolist() for row in share.rows]
        assert share.rows[share.predictors].tolist() == packed.predictors[share.places].tolist()


def test_context_ranks_get_equal_attention_work():
    packed = pack([Sample(range(301), range(i, 1000 + 77 * i)) for i in range(3)], 4)
    work = [sum(map(len, visible_rows(context_share(packed, rank, 4)))) for rank in range(4)]
    assert max(work) < 1.01 * min(work)


@given(batches(), st.integers(1, 5), st.integers(20, 60), st.integers(1, 4), st.integers(1, 3))
def test_a_split_loses_nothing_and_never_passes_the_cap(batch, ranks, cap, multiple, wave):
    shares = split_batch(batch, ranks, cap, multiple, wave)
    assert len(shares[0]) % wave == 0
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1 and shares[0]
    micro_batches = list(itertools.chain(*shares))
    assert sorted(map(id, itertools.chain(*micro_batches))) == sorted(map(id, batch))
    assert all(len(pack(micro_batch, multiple).tokens) <= cap for micro_batch in micro_batches)


def test_a_prompt_is_computed_once_for_its_answers():
    batch = [Sample(range(100), range(i, i + 11)) for i in range(8)]
    [[micro_batch]] = split_batch(batch, 1, 8192, 1)
    assert len(pack(micro_batch, 1).tokens) == 100 + 8 * 10


def test_the_cap_is_a_limit_and_not_an_average():
    batch = [Sample([group] * 4, [1, 2, 3]) for group in range(8)]
    assert [len(part) for share in split_batch(batch, 1, 8, 1) for part in share] == [1] * 8
    assert sorted(sum(map(bool, share)) for share in split_batch(batch, 3, 8, 1)) == [2, 3, 3]
    with pytest.raises(InputError, match="6 tokens does not fit"):
        split_batch(batch, 1, 7, 4)


def test_ranks_get_equal_work_even_from_few_groups():
    random = np.random.default_rng(0)
    for groups in (1, 3, 64):
        batch = [Sample([g] * 50, [i] * random.integers(20, 400)) for g in range(groups) for i in range(32)]
        loads = [sum(len(pack(part, 1).tokens) for part in share) for share in split_batch(batch, 4, 8192, 1)]
        assert max(loads) < 1.1 * np.mean(loads)


def rows_by_rank(shares):
    return [sum(map(count_rows, share)) for share in shares]


@pytest.mark.parametrize(("ranks", "cap"), [(1, 8192), (4, 2000), (16, 8192)])
def test_relatives_stay_together_and_ranks_stay_level(ranks, cap):
    """Four tool lists, each with 16 questions, each with 8 answers of log-normal lengths."""
    random = np.random.default_rng(0)
    batch = [
        Sample([tools] * 500 + [question] * 100, [answer] * int(random.lognormal(4, 0.8) + 2))
        for tools, question, answer in random.permutation(list(itertools.product(range(4), range(16), range(8))))
    ]
    shares = split_batch(batch, ranks, cap, 1)
    loads, micro_batches = rows_by_rank(shares), sum(map(bool, itertools.chain(*shares)))
    assert max(loads) < 1.05 * np.mean(loads)
    assert sum(loads) < 1.15 * (count_rows(batch) + 500 * micro_batches)  # each micro-batch needs a tool list
    assert len(shares[0]) == 1 or sum(loads) > 2 / 3 * cap * len(shares[0]) * ranks


def test_ranks_are_balanced_by_work_and_not_by_rows():
    batch = [Sample([0] * 300, [0]), *(Sample([token] * 100, [0]) for token in range(1, 10))]
    shares = split_batch(batch, 2, 8192, 1, work=Work(lambda tokens: tokens**2, 0))
    assert sorted(rows_by_rank(shares)) == [300, 900]


def test_the_keys_that_attention_copies_are_limited_too():
    batch = [Sample(range(900), [token, token]) for token in range(100)]
    [share] = split_batch(batch, 1, 1000, 1)
    assert len(share) > 1 and all(len(pack(part, 1).key_rows) <= MAX_KEY_COPIES * 1000 for part in share)


@given(batches(st.none() | st.integers(0, 9)), st.integers(1, 5), st.integers(20, 60))
def test_a_bundle_shares_one_micro_batch_or_is_refused(batch, ranks, cap):
    bundles = {s.bundle: [other for other in batch if other.bundle == s.bundle] for s in batch if s.bundle is not None}
    if any(pack(bundle, 1).real_rows > cap for bundle in bundles.values()):
        with pytest.raises(InputError, match=r"bundle \d of \d+ tokens does not fit"):
            split_batch(batch, ranks, cap, 1)
        return
    micro_batches = list(itertools.chain(*split_batch(batch, ranks, cap, 1)))
    assert sorted(map(id, itertools.chain(*micro_batches))) == sorted(map(id, batch))
    assert all(pack(micro_batch, 1).real_rows <= cap for micro_batch in micro_batches)
    assert all(any(set(bundle) <= set(part) for part in micro_batches) for bundle in bundles.values())


def test_a_model_that_cannot_be_packed_gets_the_answers_to_one_image_in_a_row_on_one_rank():
    prompts = [ImageKey(bytes([number] * 11), 9, 9).tokens(4) for number in range(3)]
    batch = [Sample(prompt, [1] * (3 * length + n)) for n, prompt in enumerate(prompts) for length in range(1, 5)]
    images = [[image_keys(sample.prompt)[0].digest[0] for (sample,) in share] for share in one_by_one(batch, 2)]
    assert images == [[2, 2, 2, 2, 0, 0], [1, 1, 1, 1, 0, 0]]


def test_a_model_that_cannot_be_packed_runs_texts_of_similar_lengths_at_the_same_time():
    shares = one_by_one([Sample([1], [2] * length) for length in (1, 5, 2, 4, 3)], 2)
    assert [[sum(len(s.response) for s in part) for part in share] for share in shares] == [[5, 3, 1], [4, 2, 0]]


def test_a_model_that_cannot_be_packed_refuses_a_bundle():
    with pytest.raises(InputError, match="bundle 'pair' cannot share a micro-batch"):
        one_by_one([Sample([1], [2], bundle="pair"), Sample([1], [3], bundle="pair")], 1)
