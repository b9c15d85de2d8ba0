"""The page, in a real browser. PAGE_SCREENSHOTS names a folder to keep pictures in."""

import base64
import http.client
import json
import os
import shutil
import ssl
import urllib.parse

import pytest
from playwright.sync_api import expect, sync_playwright

from oarlock.records.run_folder import RunFolder
from oarlock.web import history
from tests.support.jobs import write_jsonl
from tests.support.processes import WAIT_S, wait_until
from tests.support.standing import submit, up

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium (apt install chromium)")
    expect.set_options(timeout=WAIT_S * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0)
        page, errors, hosts = browser.new_page(viewport={"width": 1320, "height": 900}), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: hosts.add(urllib.parse.urlsplit(request.url).hostname))
        yield page
        browser.close()
    assert (errors, hosts) == ([], {"127.0.0.1"})


def picture(page, name):
    if folder := os.environ.get("PAGE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


@pytest.mark.slow
def test_the_page_follows_a_live_job_and_opens_the_finished_one(job, page):
    write_jsonl(job.folder / "train.jsonl", [{"prompt": f"{i} {MARKUP}", "answer": "1"} for i in range(10)])
    (job.folder / "other.py").write_text("def score(completion): return len(completion) / 100")
    gates = [job.faults.at("training", "hold", step=step) for step in (4, 9)]
    job.faults.at("training", "kill", step=7)
    client = up(job, script={"generate_s": 0.4})
    page.goto(client.services()[0].metrics_url.removesuffix("metrics"))
    expect(page.locator("#summary")).to_contain_text("No jobs yet")

    submit(job, "train.steps=10", "rollout.group_size=5")
    gates[0].wait()
    expect(page.locator("#summary")).to_contain_text("Step 3")
    expect(page.locator("#limit")).to_contain_text("The learner waits for rollouts")
    assert "run: the learner waits for rollouts" in job.command("status").finish().stdout
    expect(page.locator("#services tr", has_text="rollout-0")).to_contain_text("step 3")
    gates[0].release()
    client.swap_reward(f"{job.folder}/other.py:score")
    gates[1].wait()
    expect(page.locator("#summary")).to_contain_text("Step 8")
    reward = page.locator("figure", has_text="Reward").first
    assert len(reward.locator("polyline").get_attribute("points").split()) == 8
    assert [reward.locator(f".mark.{kind}").count() for kind in ("reward", "recovery")] == [1, 1]

    page.fill("#step", "2")
    expect(page.locator("#range")).to_have_text("Step 2: 1 to 16 of 20")
    rewards = sorted((sample["reward"] for sample in job.samples(2)), reverse=True)
    assert [float(text) for text in page.locator("article b").all_inner_texts()] == pytest.approx(rewards[:16])
    expect(page.locator("article pre").first).to_contain_text(MARKUP)
    assert page.locator("#samples img, pre b").count() == 0 and page.title() == "Oarlock"
    picture(page, "live")
    page.select_option("#order", "worst")
    page.click("#next")
    expect(page.locator("#range")).to_have_text("Step 2: 17 to 20 of 20")
    assert float(page.locator("article b").last.inner_text()) == pytest.approx(rewards[0])

    gates[1].release()
    client.wait()
    job.command("down").finish()
    expect(page.locator("#connection")).to_contain_text("Not up to date")
    viewer = job.command("page", "run")
    page.goto(viewer.wait_for(lambda: viewer.stdout.strip()))
    expect(page.locator("#range")).to_have_text("Step 10: 1 to 16 of 20")
    assert page.locator("#events li").count() == 2 and page.locator("#services-section").is_hidden()
    page.set_viewport_size({"width": 400, "height": 800})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    picture(page, "finished")


def fetch(url, path, **headers):
    address = urllib.parse.urlsplit(url)
    if address.scheme == "https":
        line = http.client.HTTPSConnection(address.netloc, context=ssl._create_unverified_context())
    else:
        line = http.client.HTTPConnection(address.netloc)
    line.request("GET", path, headers=headers)
    return line.getresponse().status


@pytest.mark.slow
def test_only_the_jobs_folders_are_served_and_only_to_this_machines_names(job):
    job.run()
    viewer = job.command("page", "run")
    url = viewer.wait_for(lambda: viewer.stdout.strip())
    assert [fetch(url, "/api/samples?job=run&step=1", Host=host) for host in ("localhost:1", "a.example")] == [200, 403]
    assert {fetch(url, f"/api/samples?{query}") for query in ("job=..&step=1", "job=run&step=../1")} == {400}
    assert "is not a run folder" in job.command("page", ".").finish(2).stderr


@pytest.mark.slow
def test_with_credentials_a_browser_gives_the_read_token_as_its_password(job):
    job.command("credentials", "keys").finish()
    url = wait_until(up(job, credentials=str(job.folder / "keys"), rollout=0, reward=0, learners=0).services)[
        0
    ].metrics_url
    passwords = [(job.folder / "keys" / "read" / "token").read_text().strip(), "wrong"]
    offers = [f"Basic {base64.b64encode(f'me:{each}'.encode()).decode()}" for each in passwords] + ["Basic !é"]
    assert [fetch(url, "/api/state", Authorization=each) for each in offers] == [200, 401, 401]


def test_a_long_run_is_averaged_and_a_line_that_is_half_written_waits(tmp_path):
    times = {"seconds": 10, "batch_seconds": 6, "learner_seconds": 3, "generation_seconds": 4, "push_seconds": 0.5}
    lines = [json.dumps({"step": step, "loss": step, "kl": None, **times}) + "\n" for step in range(1, 1202)]
    (file := tmp_path / "metrics.jsonl").write_text("".join(lines[:1200]) + lines[1200][:9])
    run = history.History(RunFolder(tmp_path))
    report = run.report()
    assert (report["step"], report["steps"][:2], list(report["curves"])) == (1200, [3, 6], ["loss"])
    assert report["curves"]["loss"][:2] == [2, 5]
    assert list(report["time"][0].values()) == [3, 4, 0.5, 1.5, 1]
    with file.open("a") as growing:
        growing.write(lines[1200][9:])
    assert run.report()["curves"]["loss"][-1] == 1201
    file.write_text(lines[0])
    assert run.report()["step"] == 1
