import math

import numpy
import pytest
import torch

from course_lib import compare
from course_lib.experiments import check_twins
from course_lib.zero import Zero2State

ONE = torch.ones(3)
NEXT = torch.nextafter(ONE, 2 * ONE)
NAN = torch.tensor([1.0, math.nan])


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (ONE, ONE.clone(), "identical"),
        ([ONE, None, {"a": 1, "b": "x"}], (ONE, None, {"b": "x", "a": 1}), "identical"),
        (numpy.ones(2), torch.ones(2, dtype=torch.float64), "identical"),
        (torch.eye(3)[:, 0], torch.tensor([1.0, 0, 0]), "identical"),
        (ONE, NEXT, "within tolerance"),
        (torch.tensor(0.0), torch.tensor(-0.0), "within tolerance"),
        (0.1 + 0.2, 0.3, "within tolerance"),
        (ONE.bfloat16(), (ONE + 0.01).bfloat16(), "within tolerance"),
        (ONE, ONE + 1e-3, "different"),
        (ONE.double(), ONE.double() + 1e-7, "different"),
        (ONE * 1e-9, ONE * 4e-9, "different"),  # as small as Adam's v
        (torch.tensor([1e6, 1.0]), torch.tensor([1e6, 1.1]), "different"),
        (torch.tensor(2**60), torch.tensor(2**60 + 1), "different"),
        (torch.tensor([math.inf, 1.0]), torch.tensor([math.inf, 2.0]), "different"),
        (torch.tensor(math.inf), torch.tensor(1e30), "different"),
    ],
)
def test_verdicts(a, b, verdict):
    report = compare(a, b)
    assert report.verdict == verdict == compare(b, a).verdict
    assert str(report).startswith(verdict) and bool(report) == (verdict != "different")


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (NAN, NAN, "simulated has nan but real has nan"),
        (math.nan, math.nan, "nan"),
        ({"m": ONE, "v": ONE}, {"m": ONE}, "v: it is missing from real"),
        ({"m": ONE}, {"m": ONE, "v": None}, "v: it is missing from simulated"),
        ([ONE, ONE], [ONE], "item 1: it is missing from real"),
        ([ONE], [None], "simulated has a Tensor but real has None"),
        ([ONE], ONE, "a list"),
        (ONE, ONE[None], r"shape \(3,\) but real has shape \(1, 3\)"),
        (ONE, ONE.double(), "torch.float32 but real has torch.float64"),
        ([ONE, "a"], [ONE, "b"], "'a' but real has 'b'"),
        *((empty, empty, "nothing to compare") for empty in ([], {}, None, [[], [None]], ONE[:0])),
    ],
)
def test_what_is_never_a_match(a, b, reason):
    with pytest.raises(AssertionError, match=reason):
        compare(a, b, rtol=1e9, atol=1e9).check()


def test_it_names_the_first_step_rank_tensor_and_element():
    def run():
        return [[Zero2State(*torch.ones(6, 2, 2)) for _ in range(3)] for _ in range(4)]

    real = run()
    real[2][1].m[1, 0] = 4
    real[3][0].w1[0, 0] = 9
    report = compare(run(), real, levels=("step", "rank"))
    assert "step 2 › rank 1 › m: at [1, 0], simulated has 1.0 but real has 4.0" in str(report)
    assert (report.failures, report.largest_difference, report.numbers) == (2, 8, 288)


def test_optimizer_state_dicts():
    def state_dict(lr):
        w = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.Adam([w], lr=lr)
        w.sum().backward()
        optimizer.step()
        return optimizer.state_dict()

    assert compare(state_dict(0.1), state_dict(0.1)).verdict == "identical"
    assert "lr" in str(compare(state_dict(0.1), state_dict(0.2)))


def test_given_tolerances_are_used_as_they_are():
    assert compare(ONE * 1e-9, ONE * 4e-9, atol=1e-8)
    assert not compare(ONE, NEXT, rtol=0, atol=0)
    with pytest.raises(ValueError, match="atol must be"):
        compare(ONE, ONE, atol=math.inf)


def test_a_tolerance_of_zero_is_not_taken_for_the_default():
    check_twins(ONE, NEXT, device="cuda")
    with pytest.raises(AssertionError):
        check_twins(ONE, NEXT, device="cuda", tolerance=0)


def test_unknown_objects_are_refused():
    with pytest.raises(TypeError, match="cannot look inside the Linear at model"):
        compare(*[{"model": torch.nn.Linear(1, 1)}] * 2)


def test_html_is_escaped():
    html = compare({"<script>": ONE}, {})._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html


def test_check_twins_demands_bits_only_of_ordered_collectives_on_the_cpu():
    with pytest.raises(AssertionError, match=r"not identical.*1\.0000001"):
        check_twins(ONE, NEXT, device="cpu")
    assert check_twins(ONE, NEXT, device="cpu", collectives="native").report
    on_cpu, on_gpu = check_twins(ONE, ONE, device="cpu"), check_twins(ONE, NEXT, device="cuda")
    assert (repr(on_cpu), on_cpu._repr_html_()) == (repr(on_gpu), on_gpu._repr_html_())
    with pytest.raises(AssertionError, match="different"):
        check_twins(ONE, 2 * ONE, device="cuda", collectives="native")
