"""The report, in a real browser."""

import random
import shutil
from collections import Counter

import pytest
from playwright.async_api import async_playwright, expect

from instar.records import report, run_files
from instar.records.report import selection
from instar_protocol.messages import FailedEpisode
from recordings import conversation, episode, group, record, step
from tiny import picture

HOSTILE = "</script><script>document.title = 'owned'</script><img src=x onerror=\"document.title = 'owned'\">"
TRACEBACK = "Traceback (most recent call last):" + '\n  File "/a/long/path/agent.py", line 3' * 40 + "\nKeyError"
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


@pytest.fixture
async def show(tmp_path):
    program = shutil.which("chromium")
    assert program, "the report's tests need chromium on the PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        page, troubles = await browser.new_page(offline=True), []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request))

        async def show(*messages, others=()):
            report.write_report(record(tmp_path / "run", *messages), tmp_path / "report.html", others, {"train.lr": 1})
            await page.goto((tmp_path / "report.html").as_uri())
            await expect(page.locator("#name")).to_have_text(f"{1 + len(others)} runs" if others else "run")
            return page

        yield show
        await browser.close()
    assert not troubles


async def test_a_reader_filters_opens_an_episode_and_switches_colours(show):
    tools = group("tools", "use the tool")
    first = conversation("FIRST " + "the " * 40, CALL, "three", "done")
    first[0].images = [picture(0)[0]]
    first[0].images[0].start, first[0].images[0].end = 20, 24
    tools.episodes[0] = episode("long", 0.25, first, conversation("summary", "again"))
    tools.failed = [FailedEpisode("f", "timeout", "too slow")]
    page = await show(group("held", purpose="eval"), group("a"), step(1, a="filtered"), tools, step(2, "tools"))

    listed = page.locator("#groups button")
    await expect(listed).to_have_count(3)
    await expect(page.locator("figcaption")).to_have_text(["Reward"])
    await page.select_option("#kind", "dropped")
    await expect(page.locator("#facts")).to_contain_text("dropped in step 1: filtered")
    await page.select_option("#kind", "all")
    await page.fill("#search", "SUMMARY")
    await expect(listed).to_have_count(1)
    await expect(page.locator("article")).to_contain_text(["reward 0.25", "reward 1", "failed: timeout"])
    left, right = [await page.locator("article").nth(n).bounding_box() for n in (0, 1)]
    assert left["y"] == right["y"] and left["x"] < right["x"]

    long = page.locator("article").first
    await expect(long).not_to_contain_text("FIRST")
    await long.get_by_role("button").click()
    await expect(long).to_contain_text("FIRST")
    await expect(long.locator(".call")).to_have_text('add({"a": 1})')
    await expect(long.locator(".segment")).to_have_count(2)
    await expect(long.locator(".turn")).to_contain_text(["turn 1", "turn 2", "turn 3"])
    await expect(long.locator("img")).to_have_js_property("naturalWidth", 16)

    async def colours(by):
        await page.select_option("#colour", by)
        script = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
        return len(set(await long.locator(".reply span").evaluate_all(script)))

    assert (await colours("mask"), await colours("version")) == (1, 2) and await colours("logprob") > 5
    await page.fill("#step", "1")
    await expect(page.locator("#title")).to_have_text("No group matches")


async def test_markup_and_escape_codes_stay_text(show):
    page = await show(group("a", HOSTILE, [HOSTILE + "\x1b[31m\u202e@SCRIPT@"], label=HOSTILE), step(1, "a"))
    await page.locator("article button").click()
    await expect(page.locator(".reply")).to_have_text(HOSTILE + r"\x1b[31m\u202e@SCRIPT@")
    await expect(page.locator("#title")).to_have_text(HOSTILE)
    assert await page.title() == "run · Instar" and await page.locator("img").count() == 0


async def test_a_large_run_is_sampled_evenly(show, monkeypatch):
    monkeypatch.setattr(selection, "_GROUPS_BYTES", 30_000)
    noise = random.Random(0)
    steps = [(group(f"t{n}", replies=[noise.randbytes(200).hex()]), step(n, f"t{n}")) for n in range(1, 101)]
    page = await show(*(message for pair in steps for message in pair))
    await expect(page.locator("#count")).to_contain_text("an even sample of the run's 100")
    shown = [*map(int, await page.locator("#groups .note").all_text_contents())]
    assert 5 < len(shown) < 50 and shown == list(range(1, 101, shown[1] - 1))


def evaluation(step_number, prompt, reply):
    held_out = group(f"e{step_number}-{prompt}", prompt, [reply], purpose="eval")
    held_out.eval_step = step_number
    return held_out


def write_run(folder, config, digest, cut_replies):
    """Writes a run of four steps and two evaluations, on two sources, with a failure."""
    failing = group("failing")
    failing.failed = [FailedEpisode("failing-2", "agent_error", TRACEBACK)]
    record(folder, evaluation(0, "sum", f"{folder.name} at first"), evaluation(0, "other", "no"), failing)
    record(folder, evaluation(4, "sum", f"{folder.name} at last"))
    for number in range(5):
        figures = {
            "reward": number / 5,
            "cut_replies": cut_replies,
            "entropy": 1,
            "reward_parts/format": 0.5,
            "info/x": 2,
        }
        figures |= {f"{name}/{source}": value for name, value in figures.items() for source in ("maths", HOSTILE)}
        if number:
            run_files.append_metrics(folder, {"step": number, **figures})
        if number % 4 == 0:
            run_files.append_metrics(folder, {"step": number, "eval_reward": number / 8, "eval_reward_stderr": 0.05})
    (folder / "config.toml").write_text(f"[run]\ndir = '{folder}'\n[model]\nname = 'same'\n{config}")
    (folder / "inputs.json").write_text(f'{{"/a/rather/long/path/to/the/project/rewards.py": "{digest}"}}')
    return folder


@pytest.mark.parametrize("width", [1440, 375], ids=["laptop", "phone"])
@pytest.mark.parametrize("runs", [1, 3])
async def test_findings_come_first_and_nothing_is_wider_than_the_screen(show, tmp_path, runs, width):
    write_run(tmp_path / "run", "", "aa", cut_replies=1)
    others = [write_run(tmp_path / name, f"[train]\nlr = {lr}", name, 0) for name, lr in {"aa": 1, "bb": 2}.items()]
    page = await show(others=others[: runs - 1])
    await page.set_viewport_size({"width": width, "height": 800})
    await page.click("summary")

    await expect(page.locator(".finding h2")).to_have_text("Most replies are cut " + "run · " * (runs > 1) + "step 3")
    finding, chart = [await page.locator(name).first.bounding_box() for name in (".finding", "figure")]
    assert finding["y"] + finding["height"] < min(chart["y"], 800)
    held_out = page.locator("figure", has_text="Held-out reward")
    await expect(held_out.locator("polygon")).to_have_count(runs)
    await expect(held_out).to_contain_text("0.5 ± 0.050")
    rows = ["train.lr112", "the content of /a/rather/long/path/to/the/project/rewards.pyaaaabb"]
    await expect(page.locator("#differences tbody tr")).to_have_text(rows if runs > 1 else [])

    await page.select_option("#source", "maths")
    await expect(page.locator("figure", has_text="Entropy").locator("polyline")).to_have_count(runs)
    await expect(held_out).to_have_count(0)

    name = "bb" if runs > 1 else "run"
    if runs > 1:
        await page.select_option("#run", label=name)
    await page.select_option("#kind", "eval")
    await page.check("#across")
    await expect(page.locator(".reply")).to_have_text([f"{name} at first", f"{name} at last"])
    await expect(page.locator("#episodes h3")).to_contain_text(["step 0", "step 4"])
    assert await page.evaluate("document.documentElement.scrollWidth") <= width

    await page.select_option("#kind", "failed")
    await expect(page.locator(".failed .tokens")).to_have_text(TRACEBACK)
    await expect(page.locator(".failed .id")).to_have_text("failing-2")
    assert await page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_sample_keeps_rare_failures_and_each_evaluation_of_its_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_MAX_GROUPS", 40)
    messages = []
    for number in range(1, 121):
        messages += [group(f"t{number}"), step(number, f"t{number}")]
        if number == 78:
            messages[-2].failed = [FailedEpisode("f", "timeout", "")]
        if number % 40 == 0:
            prompts = random.Random(number).sample(range(31), 31)
            messages += [evaluation(number, str(prompt), "reply") for prompt in prompts]
    groups = selection.sample_groups(record(tmp_path, *messages)).groups
    evaluations = Counter(each["prompt"] for each in groups if each["purpose"] == "eval")
    assert len(groups) <= 40 and len(evaluations) > 1 and set(evaluations.values()) == {3}
    assert [each["id"] for each in groups if each["failed"]] == ["t78"]
