import signal

import pytest

from torchclinic._core.interrupts import uninterrupted


@pytest.mark.parametrize(("stops_sooner", "expected"), [(False, [1, 2]), (True, [1])])
def test_ctrl_c_waits_for_the_end_or_for_a_safe_place(stops_sooner, expected):
    done = []
    with pytest.raises(KeyboardInterrupt), uninterrupted() as stop_if_asked:
        stop_if_asked()
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        done.append(1)
        if stops_sooner:
            stop_if_asked()
        done.append(2)
    assert done == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
