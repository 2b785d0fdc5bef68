"""Which lines of an engine's log are shown as the cause of its failure."""

from sparkfleet_runtime.node.process import essentials

ENDING = ["shutting down"] * 3


def test_an_error_that_a_warning_quotes_is_not_a_cause():
    lines = [
        "(APIServer pid=7) WARNING 06-01 10:00:00 [system_utils.py:255] This can cause `OSError: [Errno 24]`",
        "(EngineCore pid=9) ERROR 06-01 10:00:09 [core.py:1510] ValueError: the KV cache is too small",
    ]
    assert essentials(lines + ENDING, 3) == ["ValueError: the KV cache is too small", "...", *ENDING]


def test_an_error_that_names_a_log_level_is_one():
    error = "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"
    assert essentials([error, *ENDING], 3) == [error, "...", *ENDING]
