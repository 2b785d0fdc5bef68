"""A round's figures, from timings that are easy to follow."""

from collections import Counter

import pytest

from sparkfleet_runtime.errors import SparkfleetError
from sparkfleet_runtime.node.bench import figures


def round_of(answers, prompted=0, generated=0, finished=0):
    """Each answer has 11 tokens after a prompt of 100, and is (sent, first token, last token)."""
    result = {
        "start_times": [sent for sent, _, _ in answers],
        "ttfts": [first - sent for sent, first, _ in answers],
        "itls": [[(last - first) / 5] * 5 for _, first, last in answers],
        "total_input_tokens": 100 * len(answers),
        "total_output_tokens": 11 * len(answers),
        "duration": 9,
        "output_throughput": 11 * len(answers) / 9,
    }
    counted = {
        "vllm:prompt_tokens_total": 100 * len(answers) + prompted,
        "vllm:generation_tokens_total": 11 * len(answers) + generated,
        "vllm:request_success_total": len(answers) + finished,
    }
    return figures.of_round(2, result, Counter(counted))


@pytest.mark.parametrize(
    ("answers", "in_all", "a_stream", "batch", "first_token"),
    [
        pytest.param([(0, 1, 3), (3, 6, 8)], 5, 5, 1, 2, id="in turn, without the time for prompts"),
        pytest.param([(0, 1, 3), (0, 1, 3)], 10, 5, 2, 1, id="together"),
        pytest.param([(0, 1, 3), (0, 2, 5)], 5, 4, 1.25, 1.5, id="overlapping"),
        pytest.param([(0, 2, 3), (0, 1, 5)], 5, 4, 1.25, 1.5, id="one within the other"),
    ],
)
def test_speed_counts_the_time_in_which_answers_are_under_way(answers, in_all, a_stream, batch, first_token):
    found = round_of(answers)
    names = ("tokens_per_second", "stream_tokens_per_second", "batch", "first_token_seconds")
    assert [found[name] for name in names] == pytest.approx([in_all, a_stream, batch, first_token])


@pytest.mark.parametrize(
    ("prompted", "generated", "finished", "others"),
    [
        pytest.param(0, 0, 0, 0, id="nobody"),
        pytest.param(72, 3, 3, 0, id="three probes of the watchdog"),
        pytest.param(10, 20, 1, 30, id="a short chat"),
        pytest.param(0, 5, 0, 5, id="an answer that began before and goes on"),
        pytest.param(5000, 1, 1, 5001, id="a long prompt"),
    ],
)
def test_other_traffic_is_what_the_engine_counted_beyond_ours(prompted, generated, finished, others):
    assert round_of([(0, 1, 2)], prompted, generated, finished)["other_tokens"] == others


def test_answers_that_come_in_one_piece_have_no_speed():
    with pytest.raises(SparkfleetError, match="Raise sparkfleet_bench_answer_tokens"):
        round_of([(0, 1, 1)])


def test_counters_are_summed_over_their_labels():
    lines = ['vllm:a_total{model_name="my model",why="stop"} 2.0', 'vllm:a_total{why="length"} 1e+03']
    assert figures.totals(lines) == {"vllm:a_total": 1002}
