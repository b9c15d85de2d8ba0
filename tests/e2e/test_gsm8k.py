"""Real models on real data."""

import json
import shutil
import urllib.parse
import urllib.request

import pytest
import yaml

from oarlock_common.serving.network import free_port
from tests.support.processes import SHARED
from tests.support.soundness import assert_records_sound

GSM8K = SHARED / "data" / "gsm8k"
pytestmark = [
    pytest.mark.long,
    pytest.mark.alone,
    pytest.mark.skipif(not GSM8K.is_dir(), reason="needs the GSM8K files"),
]


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus (on Debian: apt install prometheus)")
def test_three_steps_on_two_replicas_while_prometheus_scrapes(real_job, processes, tmp_path):
    job, address = real_job("HuggingFaceTB/SmolLM2-135M-Instruct"), f"127.0.0.1:{free_port()}"
    job.output.mkdir()
    discovery = {"files": [str(job.output / "prometheus-targets.json")], "refresh_interval": "2s"}
    scrape = {"job_name": "oarlock", "scrape_interval": "1s", "file_sd_configs": [discovery]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}")
    processes.start("prometheus", *flags, cwd=tmp_path)

    job.run(
        *(f"data.train={GSM8K}/train.jsonl", "data.max_length=512", "reward.use=gsm8k", "kl.coef=0.01"),
        *("rollout.replicas=2", "rollout.max_new_tokens=48", "train.lr=1e-5", "rollout.shared_memory=false"),
    )

    def highest(metric):
        query = urllib.parse.urlencode({"query": f"max_over_time({metric}[1h])"})
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{address}/api/v1/query?{query}"
        )
        return {r["metric"]["service"]: float(r["value"][1]) for r in json.load(reply)["data"]["result"]}

    metrics = job.metrics()
    print(*metrics, sep="\n")
    assert len(metrics) == 3 and max(line["logprob_gap"] for line in metrics) < 1e-3
    assert highest("up") == dict.fromkeys(["orchestrator", "learner-0", "reward-0", "rollout-0", "rollout-1"], 1)
    tokens = sum(line["tokens"] for line in metrics)
    generated = highest("oarlock_rollout_tokens_total")
    assert len(generated) == 2 and min(generated.values()) > 0 and sum(generated.values()) == tokens
    assert highest("oarlock_learner_tokens_total") == {"learner-0": tokens}
    assert highest('oarlock_reward_samples_total{outcome="scored"}') == {"reward-0": 48}
    gauges = "step reward kl entropy clip_fraction tied_groups cut_off staleness logprob_gap tokens_per_second"
    for name in (*gauges.split(), "samples_per_second"):
        assert highest(f"oarlock_{name}") == {"orchestrator": pytest.approx(max(line[name] for line in metrics))}
    for name in ("queue_depth", "weight_bytes_total", "weight_seconds_sum", 'phase_seconds_sum{phase="learner"}'):
        assert highest(f"oarlock_{name}")["orchestrator"] > 0


def test_ten_steps_in_bf16_with_a_kl_term_on_two_zero_3_ranks(real_job):
    job = real_job("HuggingFaceTB/SmolLM2-360M-Instruct")
    command = job.start(
        *(f"data.train={GSM8K}/train.jsonl", "data.max_length=512", "kl.coef=0.01"),
        # This model may get none of its 80 answers right, so a small term breaks the ties.
        "reward.use=[gsm8k, {use: 'reward.py:score', weight: 0.1}]",
        "data.template={question}\nWork it out step by step, then write #### and the final number.",
        *("data.chat=true", "rollout.group_size=4", "rollout.max_new_tokens=192", "train.steps=10", "train.lr=2e-6"),
        *("train.batch_size=2", "learner.dtype=bf16", "learner.ranks=2", "learner.zero_stage=3"),
    )
    command.process.wait(3600)
    print(command.finish().stderr)
    metrics = job.metrics()
    assert max(line["logprob_gap"] for line in metrics) < 0.05
    assert all(line["tied_groups"] < 1 and line["grad_norm"] > 0 for line in metrics)
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-6) and metrics[-1]["kl"] > 0
    assert assert_records_sound(job, 10).steps_with_samples == 10
