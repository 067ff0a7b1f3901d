"""Every command that writes, killed at each step on disk and run on a full disk."""

import pytest
from interruptions import check_full_disk, check_kills
from workspace import COMMANDS, NEED_K2

pytestmark = pytest.mark.usefixtures("work")
# These have hundreds of steps, in a pattern that repeats.
STRIDES = {"lw": 3, "rnn": 7, "lrn": 13, "first-pass": 3, "lattices": 3}


@pytest.fixture(params=COMMANDS)
def output(request):
    if request.param in NEED_K2:
        pytest.importorskip("k2")
    return request.param


def test_rerun_recovers_from_each_kill(output):
    assert check_kills(output, STRIDES.get(output, 1)) > 4


def test_rerun_recovers_from_a_full_disk(output):
    assert check_full_disk(output) > 0
