"""The real reward service, with its worker processes."""

import json

import grpc
import pytest

from oarlock.scorers import read_scorer
from oarlock_protos.v1 import reward_pb2 as pb
from oarlock_protos.v1.reward_pb2_grpc import RewardStub
from tests.support.processes import Processes
from tests.support.services import start_service


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Processes() as processes:
        yield RewardStub(start_service(processes, "reward", tmp_path_factory.mktemp("cluster")))


@pytest.fixture
def load(service, tmp_path):
    def load_source(source, name="f", timeout_s=60):
        (tmp_path / "reward.py").write_text(source)
        scorer = read_scorer(f"{tmp_path}/reward.py:{name}")
        names = ["prompt", "answer", "level"]
        service.Load(
            pb.LoadRewardRequest(job_id="j", scorer=scorer, argument_names=names, workers=2, timeout_s=timeout_s)
        )

    return load_source


def score(service, *completions):
    arguments = json.dumps({"prompt": "p", "answer": "007", "level": 3})
    samples = [pb.ScoreSample(completion=text, arguments_json=arguments) for text in completions]
    verdicts = service.Score(pb.ScoreRequest(job_id="j", samples=samples)).verdicts
    return [verdict.score if verdict.HasField("score") else verdict.error for verdict in verdicts], verdicts


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion): return completion == 'x'",
        "def f(level, answer, unused=5): return (level, answer, unused) == (3, '007', 5)",
        "def f(prompt, completion, answer, **columns): return (prompt, columns) == ('p', {'level': 3})",
        "async def f(completion): return 1",
        "import signal\ndef f():\n    signal.signal(signal.SIGALRM, print)\n    print('noise')\n    return 1",
        "from helper import ONE\ndef f(): return ONE",
        "\ufeffdef f():\r\n    return 1\r\n",
    ],
)
def test_a_function_gets_the_arguments_it_names(service, load, tmp_path, source):
    (tmp_path / "helper.py").write_text("ONE = 1")
    load(source)
    assert score(service, "x", "x", "x")[0] == [1, 1, 1]


def test_return_values_are_read_or_refused_but_never_made_zero(service, load):
    load("import numpy\ndef f(completion): return eval(completion)")
    results, verdicts = score(service, "0", "numpy.float32(0.5)", "numpy.True_", "{'score': 2, 'acc': 1, 'note': 'x'}")
    assert results == [0, 0.5, 1, 2] and dict(verdicts[3].extras) == {"acc": 1}
    refused = ["None", "float('nan')", "'1'", "[1]", "{'reward': 1}", "{'score': None}", "10**400", "1/0"]
    results, _ = score(service, *refused)
    assert all(isinstance(result, str) and result.startswith("f r") for result in results)
    assert results[-1] == "f raised ZeroDivisionError: division by zero (line 2)"


def test_stuck_and_dead_workers_cost_one_verdict_each_and_come_back_with_the_same_code(service, load, tmp_path):
    load("import os, re, time\ndef f(completion): return eval(completion)", timeout_s=2)
    (tmp_path / "reward.py").write_text("def f(): return -1")
    spin = "re.match('(a*)*b', 'a' * 99)"
    results, _ = score(service, "1", "time.sleep(1e6)", "2", spin, "os._exit(7)", "3", "4")
    timeout, died = "f failed: timed out after 2 s", "f failed: its worker exited with status 7"
    assert results == [1, timeout, 2, timeout, died, 3, 4]


@pytest.mark.parametrize(
    "source, problem",
    [
        ("def f(:", "could not be imported: SyntaxError"),
        ("\nimport no_such_module", r"no_such_module.*line 2"),
        ("import os; os._exit(1)", "exited with status 1"),
        ("def g(): pass", "has no function 'f'. It has: g"),
        ("def f(prompts, completions): pass", "needs `prompts`, but the data offers only completion, prompt"),
    ],
)
def test_a_broken_function_is_refused_when_loaded(load, source, problem):
    with pytest.raises(grpc.RpcError) as refusal:
        load(source)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    refusal.match(problem.replace("'", r"\\?'"))
