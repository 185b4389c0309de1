"""Back-off, lenient JSON, server-sent events, and time limits that outlast a freeze."""

import asyncio
import time

import pytest

from uni_agent import jsontext, sse
from uni_agent.errors import Fault, Kind
from uni_agent.retries import backoff, retry
from uni_agent.timeouts import Timeout


def test_the_back_off_doubles_up_to_its_limit():
    for failures, pause in ((1, 0.5), (3, 2), (9, 30), (5000, 30)):
        assert 0.75 * pause <= backoff(failures) <= 1.25 * pause


@pytest.mark.parametrize(("kind", "calls"), [(Kind.SANDBOX_START, 3), (Kind.SANDBOX_AUTH, 1)])
async def test_only_a_fault_that_may_pass_is_retried(kind, calls):
    made = []

    async def work():
        made.append(1)
        raise Fault(kind, "no")

    with pytest.raises(Fault):
        await retry(work, tries=3, first=0.001)
    assert len(made) == calls


def test_json_that_is_nearly_valid_is_read():
    text = b'["half \\ud83d \\\\ud83d \\ud83d\\ude00", "a\nb", "\xff"]'
    assert jsontext.loads(text) == ["half \ufffd \\ud83d 😀", "a\nb", "\ufffd"]


@pytest.mark.parametrize("text", ["{", "[NaN]", "[" * 70 + "]" * 70, "[" * 100_000], ids=range(4))
def test_other_text_is_a_value_error(text):
    with pytest.raises(ValueError):
        jsontext.loads(text)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_events_are_read_however_the_stream_is_cut(size):
    stream, reader = b": ping\n\nevent: a\r\ndata: 1\r\n\r\ndata:2\ndata: [DONE]", sse.EventReader()
    chunks = [*(stream[at : at + size] for at in range(0, len(stream), size)), b""]
    assert [data for chunk in chunks for data in reader.feed(chunk)] == [b"1", b"2", sse.DONE]


async def test_a_limit_does_not_count_a_freeze_and_still_expires():
    outlasted = False
    with pytest.raises(TimeoutError):
        async with Timeout(1):
            time.sleep(1.5)
            await asyncio.sleep(0.01)
            outlasted = True
            await asyncio.sleep(60)
    assert outlasted
