"""The rules, the configuration and the dashboard, against real Prometheus tools and a live run."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from oarlock_common.serving.network import free_port
from tests.support.processes import ROOT, wait_until
from tests.support.standing import submit, up

FOLDER = ROOT / "deploy" / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "dashboard.json").read_text())
pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus (apt install prometheus)")


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_a_unit_test_and_a_remedy():
    promtool("test", "rules", FOLDER / "alerts.test.yml")
    tests = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}
    assert fired == set(re.findall(r"\| `(Oarlock\w+)` \|", (ROOT / "docs" / "operating.md").read_text()))


def minutes_of(steps):
    """Each minute's figures of a job whose steps of 65M tokens take so many minutes, from the orchestrator's start."""
    last_s, tokens = 0, 0
    for minutes in steps:
        for minute in range(minutes):
            speed = 65e6 / last_s if last_s else "NaN"
            yield {
                "seconds_since_commit": 60 * minute,
                "step_seconds": last_s,
                "tokens_total": tokens,
                "tokens_per_second": speed,
            }
        last_s, tokens = 60 * minutes, tokens + 65e6


def test_no_alert_fires_on_sound_steps_of_seventy_minutes(tmp_path):
    """After a start, nothing overlaps the first step's sampling. The second start also replays a step."""
    minutes = [*minutes_of([150, 70, 65, 80, 70, 70]), *minutes_of([220, 70, 75, 70])]
    series = [
        {"series": f'oarlock_{name}{{job_id="usual"}}', "values": " ".join(str(each[name]) for each in minutes)}
        for name in minutes[0]
    ]
    series.append({"series": 'up{job="oarlock", role="orchestrator"}', "values": f"1x{len(minutes)}"})
    ever_fired = f'count_over_time(ALERTS{{alertstate="firing"}}[{len(minutes)}m])'
    test = {"input_series": series, "promql_expr_test": [{"expr": ever_fired, "eval_time": f"{len(minutes) - 1}m"}]}
    test["interval"] = "1m"
    (file := tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": ["alerts.yml"], "tests": [test]}))
    shutil.copy(FOLDER / "alerts.yml", tmp_path)
    promtool("test", "rules", file)


@pytest.mark.slow
def test_prometheus_finds_a_new_replica_and_every_query_finds_its_metrics(job, processes, tmp_path):
    job.command("credentials", "keys").finish()
    job.env["OARLOCK_CREDENTIALS"], port, address = str(job.folder / "keys"), free_port(), f"127.0.0.1:{free_port()}"
    client = up(job, script={"step_s": 0.3}, credentials=str(job.folder / "keys"), metrics_port=port)
    folder = shutil.copytree(FOLDER, tmp_path / "prometheus")
    shutil.copytree(job.folder / "keys" / "read", folder / "credentials")
    promtool("check", "config", config := folder / "prometheus.yml")
    config.write_text(config.read_text().replace("orchestrator:7401", f"127.0.0.1:{port}").replace("15s", "1s"))
    server = processes.start("prometheus", f"--config.file={config}", f"--web.listen-address={address}", cwd=folder)
    submit(job, "train.steps=10000")
    server.wait_for(lambda: "ready to receive" in server.stderr)

    def query(text):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))["data"]["result"]

    def sampling():
        return {each["metric"]["service"] for each in query("oarlock_rollout_tokens_total > 0")}

    wait_until(lambda: sampling() == {"rollout-0"})
    client.scale("rollout", 2)
    wait_until(lambda: sampling() == {"rollout-0", "rollout-1"})

    panels = [target["expr"].replace("$job", "run") for panel in DASHBOARD["panels"] for target in panel["targets"]]
    for text in panels:
        assert wait_until(lambda text=text: query(text), 20), text
    texts = [*(rule["expr"] for rule in RULES), DASHBOARD["templating"]["list"][1]["query"]]
    for selector in {found for text in texts for found in re.findall(r"\b(?:oarlock_\w+|up)(?:\{.*?\})?", text)}:
        assert query(selector), selector
    assert [rule["alert"] for rule in RULES if query(rule["expr"])] == []
