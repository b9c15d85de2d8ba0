"""The guard round `torch.compile`, and the learner's functions through the real compiler on a CPU."""

import shutil

import pytest
import torch

from oarlock_learner.model.fused import blocked_head, compiled, layers
from oarlock_learner.model.fused.compiled import Compiled, relative_error
from tests.learner.model.test_blocked_head import make_head, plain


@pytest.fixture(autouse=True)
def _on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(compiled, "DEVICE_TYPES", ("cpu",))


def doubled(x):
    return (2 * x,)


def without_a_compiler(x):
    raise RuntimeError("Failed to find C compiler.\nA long trace")


def for_the_trial_only(x):
    return without_a_compiler(x) if len(x) == 5 else doubled(x)


def guarded(monkeypatch, kernel):
    monkeypatch.setattr(compiled, "_compile", lambda function: kernel)
    return Compiled(doubled, lambda x: (x,))


def test_kernels_that_agree_are_tried_once_and_then_used(monkeypatch):
    rows = []
    function = guarded(monkeypatch, lambda x: rows.append(len(x)) or doubled(x))
    for count in (5, 1, 6):
        assert function(torch.ones(count, 4))[0].equal(torch.full((count, 4), 2.0))
    assert rows == [*compiled._TRIAL_ROWS, 5, 6]


@pytest.mark.parametrize(
    "kernel, reason",
    [
        (lambda x: (2.01 * x,), "off by 0.5%"),
        (lambda x: (x * torch.nan,), "off by nan%"),
        (without_a_compiler, "Failed to find C compiler"),
        (for_the_trial_only, "Failed to find C compiler"),
    ],
)
def test_kernels_that_differ_or_fail_give_way_to_the_plain_function(monkeypatch, caplog, kernel, reason):
    function = guarded(monkeypatch, kernel)
    for _ in range(2):
        assert function(torch.ones(5, 4))[0].equal(torch.full((5, 4), 2.0))
    assert caplog.text.count("doubled runs unfused") == 1 and reason in caplog.text


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU.")
def test_the_head_and_the_gate_compile_once_for_all_sizes_and_temperatures(monkeypatch):
    functions = [blocked_head.softmax_statistics[False], blocked_head.logit_gradient[False]]
    functions += [layers.gated, layers.gated_gradients]
    for function in functions:
        monkeypatch.setattr(function, "problems", {})

    def one_pass(tokens, temperature):
        head, gate, targets = make_head(tokens, 700, 12, torch.bfloat16)
        hidden = layers._SwiGlu.apply(gate[None], gate[None])[0]
        head(hidden, targets, temperature, True)[0].sum().backward()
        exact = gate.detach().double().requires_grad_()
        distribution, leaves = plain(head, hidden, temperature)
        distribution.log_prob(targets).sum().backward()
        (exact.sigmoid() * exact * exact).backward(leaves[0].grad)
        assert relative_error(gate.grad, exact.grad) < 0.01 and relative_error(head.weight.grad, leaves[1].grad) < 0.01

    one_pass(30, 1.0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens, temperature in [(25, 0.7), (16, 1.0), (5, 1.3), (300, 1.0)]:
            one_pass(tokens, temperature)
    assert [list(function.problems.values()) for function in functions] == [[""]] * 4
