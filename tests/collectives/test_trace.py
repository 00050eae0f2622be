import pytest
import torch

from course_lib.collectives import Event, Trace, simulated

X = [torch.ones(4), torch.ones(4)]


def test_traces_nest_and_stop():
    with Trace() as outer:
        with Trace() as inner:
            simulated.all_reduce(X)
        simulated.broadcast(X)
    simulated.reduce(X)
    assert inner.events == [Event("all_reduce", {0: 16, 1: 16})]
    assert outer.operations == ["all_reduce", "broadcast"]
    assert (outer.bytes_by_rank, outer.total_bytes) == ([32, 16], 48)


def test_a_refused_call_is_not_recorded_and_recording_goes_on():
    with Trace() as trace:
        with pytest.raises(ValueError, match="shape"):
            simulated.all_reduce([torch.ones(1), torch.ones(2)])
        simulated.all_gather(X)
    assert trace.operations == ["all_gather"]


def test_merge_refuses_ranks_that_called_different_collectives():
    traces = [Trace([Event("reduce", {0: 0})]), Trace([Event("broadcast", {1: 0})])]
    with pytest.raises(ValueError, match=r"rank 1 called \['broadcast'\]"):
        Trace.merge(traces)


def test_only_the_order_of_one_ranks_events_counts_in_a_comparison():
    left, right = Event("all_gather", {0: 4, 1: 4}), Event("all_gather", {2: 4, 3: 4})
    across = Event("all_reduce", {0: 4, 2: 4})
    assert Trace([left, right, across]) == Trace([right, left, across])
    assert Trace([left, right, across]) != Trace([left, across, right])
    assert Trace([left, right]) != Trace([left])
