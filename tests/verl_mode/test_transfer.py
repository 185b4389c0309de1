from unittest import mock

import pytest

pytestmark = pytest.mark.slow


def test_a_vision_processor_gives_verls_own_fields_without_tokenizing_the_trajectory_again():
    from benchmarks.vision_processor import TextWorker, VerlWorker, fields, make_processor, trajectory

    processor = make_processor()
    ids = trajectory(processor, 2)
    expected_inputs, expected_positions = fields(VerlWorker, processor, ids)
    with mock.patch.object(processor.tokenizer, "decode", wraps=processor.tokenizer.decode) as decode:
        inputs, positions = fields(TextWorker, processor, ids)
    assert inputs == expected_inputs and positions.equal(expected_positions) and positions.shape == (1, 4, len(ids))
    assert len(decode.call_args.args[0]) <= 16
