"""The report, in a real browser."""

import random
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from instar.records import report, report_groups
from instar_protocol.messages import FailedEpisode
from recordings import conversation, episode, group, record, step
from tiny import picture

HOSTILE = "</script><script>document.title = 'owned'</script><img src=x onerror=\"document.title = 'owned'\">"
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

        async def show(*messages):
            report.write_report(record(tmp_path / "run", *messages), tmp_path / "report.html")
            await page.goto((tmp_path / "report.html").as_uri())
            await expect(page.locator("#name")).to_have_text("run")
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
    monkeypatch.setattr(report_groups, "_GROUPS_BYTES", 30_000)
    noise = random.Random(0)
    steps = [(group(f"t{n}", replies=[noise.randbytes(200).hex()]), step(n, f"t{n}")) for n in range(1, 101)]
    page = await show(*(message for pair in steps for message in pair))
    await expect(page.locator("#count")).to_contain_text("an even sample of the run's 100")
    shown = [*map(int, await page.locator("#groups .note").all_text_contents())]
    assert 5 < len(shown) < 50 and shown == list(range(1, 101, shown[1] - 1))
