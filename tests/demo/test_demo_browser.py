"""The demo in a real browser. One page serves all the tests, as it is slow to load."""

import io
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from held import PATIENCE, Held, holding, until
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from relay import Relay
from toy import toy_pipeline

from vargen import VargenPipeline
from vargen.benchmark.plan import Plan
from vargen.benchmark.run import run_benchmark
from vargen.demo import racing, views
from vargen.demo.form import offered_methods
from vargen.demo.reports import read_report
from vargen.demo.server import serving
from vargen.demo.service import DemoService
from vargen.png import read_settings

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
BROWSER = next(filter(None, map(shutil.which, BROWSERS)), None)
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 720}
HOSTILE = '<h6>A "report" &amp; more</h6><script>document.body.textContent = "ran"</script>'
# The share of a canvas that has been painted.
PAINTED = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((value, index) => index % 4 == 3 && value).length / (data.length / 4);
}"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not BROWSER, reason=f"none of {BROWSERS} is on the PATH"),
]
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def site(mini, tmp_path_factory):
    queries = VargenPipeline.from_pretrained("mini-lpd", device="cpu")
    photo = VargenPipeline.from_pretrained("mini-photo", device="cpu")
    held, toy = Held(mini.model), toy_pipeline(rows=8, columns=8)
    toy.model.examples = ["a"]
    service = DemoService(
        {"mini": mini, "mini-lpd": queries, "held": held, "toy": toy, "photo": photo}
    )
    plan = Plan(["zipar"], num_images=2, features="none", latency_images=1, audit_images=0)
    run_benchmark(toy, plan.checked(), folder := tmp_path_factory.mktemp("run"))
    report = read_report(folder) + HOSTILE
    with (
        holding(),
        serving(service, report) as address,
        Relay(address) as relay,
        sync_playwright() as driver,
    ):
        browser = driver.chromium.launch(executable_path=BROWSER)
        page, faults = browser.new_context(reduced_motion="reduce").new_page(), []
        page.context.set_default_timeout(1000 * PATIENCE)
        own = (relay.address, "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(relay.address)
        yield SimpleNamespace(page=page, service=service, faults=faults, held=held, relay=relay)
        browser.close()


@pytest.fixture(autouse=True)
def no_script_fails_and_no_other_host_is_asked(site):
    site.held.free.clear()
    yield
    site.held.free.set()
    faults, site.faults[:] = list(site.faults), []
    assert not faults


def field(tab, name):
    return tab.get_by_label(name, exact=True)


def choose(tab, name, value):
    field(tab, name).select_option(value)


def open_tab(site, name, model="mini", *methods, size=DESKTOP, prompt="fox", seed="", images=1):
    """A tab whose form is in a known state."""
    site.page.set_viewport_size(size)
    site.page.get_by_role("tab", name=name).click()
    tab = site.page.get_by_role("tabpanel")
    if name != "Benchmark":
        choose(tab, "Model", model)
        tab.locator("details:has(.vg-sampling)").evaluate("details => { details.open = true }")
        tab.get_by_role("button", name="Use the model's defaults").click()
        tab.get_by_text("Sampling", exact=True).click()
        for title, method in zip(["Method"] if images else ["Left", "Right"], methods, strict=True):
            choose(tab, title, method.partition(":")[0])
            field(tab, f"{title} options").fill(method.partition(":")[2])
        field(tab, "Prompt").fill(prompt)
        field(tab, "Seed").fill(seed)
        if images:
            field(tab, "Images").fill(str(images))
    return tab


def generate_tab(site, model="mini", method="zipar:window=1", **form):
    return open_tab(site, "Generate", model, method, **form)


def race_tab(site, left, right, model="toy", **form):
    return open_tab(site, "Race", model, left, right, **{"prompt": "a", "images": 0} | form)


def run(tab, press=None):
    """Press the button, or do `press`, and wait until that request has been answered in full."""
    with tab.page.expect_request("**/queue/join*"):
        (press or tab.locator(".vg-start").click)()
    expect(tab.locator(".vg-start")).to_have_attribute("aria-busy", "false")


def status(tab):
    return tab.locator("[data-state] .vg-state")


def failure(tab):
    return tab.locator("[data-state=failed]")


def download(link, path):
    with link.page.expect_download() as started:
        link.click()
    started.value.save_as(path)
    return started.value.suggested_filename


def test_a_change_of_model_keeps_what_the_visitor_changed_and_no_more(site):
    tab = generate_tab(site, method="exact", prompt="rocket on blue", images=2)
    tab.get_by_text("Sampling", exact=True).click()
    guidance = field(tab, "Guidance (CFG)")
    usual = {name: f"{one.model.defaults.guidance_scale:g}" for name, one in pipes(site)}
    assert usual["mini"] != usual["mini-lpd"]
    expect(guidance).to_have_value(usual["mini"])

    choose(tab, "Model", "mini-lpd")
    expect(field(tab, "Method")).to_have_value("locality")
    expect(guidance).to_have_value(usual["mini-lpd"])
    expect(field(tab, "Prompt")).to_have_value("rocket on blue")
    expect(field(tab, "Images")).to_have_value("2")
    suited = offered_methods(site.service.models["mini-lpd"])
    expect(field(tab, "Method").locator("option")).to_have_text(suited)

    guidance.fill(usual["mini"])  # typed, though it is the next model's default
    for model in ("mini", "mini-lpd"):
        choose(tab, "Model", model)
        expect(guidance).to_have_value(usual["mini"])
    tab.get_by_role("button", name="Use the model's defaults").click()
    expect(guidance).to_have_value(usual["mini-lpd"])


def test_options_go_where_they_do_not_apply_and_stay_where_they_do(site):
    tab = generate_tab(site, method="exact:window=4,draft=mini-drafter")
    options = field(tab, "Method options")
    for name, value, kept in [
        ("Method", "zipar", "window=4"),
        ("Method", "sjd", "window=4,draft=mini-drafter"),
        ("Model", "photo", "window=4"),
        ("Model", "mini", "window=4,draft=mini-drafter"),
        ("Method", "mc-sjd:draft=mini-drafter", "window=4"),
        ("Model", "photo", "window=4"),
    ]:
        choose(tab, name, value)
        expect(options).to_have_value(kept)
    expect(field(tab, "Method")).to_have_value("mc-sjd")
    choose(tab, "Model", "mini")
    choose(tab, "Method", "ar")
    expect(options).to_have_value("")
    run(tab)
    expect(tab.locator(".vg-heading p")).to_have_text("mini · ar")
    expect(tab.locator(".vg-mistake, .vg-failure")).to_have_count(0)


@pytest.mark.parametrize(
    ("box", "wrong", "allowed"),
    [
        ("Images", "100", "a whole number from 1 to 4"),
        ("Guidance (CFG)", "100", "a number from 1 to 20"),
        ("Temperature", "100", "a number from 0 to 2"),
        ("Top-k (0 keeps all)", "1.5", "a whole number from 0 to "),
        ("Top-p", "100", "a number from 0.01 to 1"),
    ],
)
def test_a_wrong_or_missing_number_names_its_box_and_range(site, caplog, box, wrong, allowed):
    tab = generate_tab(site)
    tab.get_by_text("Sampling", exact=True).click()
    for text in (wrong, ""):
        field(tab, box).fill(text)
        run(tab, lambda: field(tab, box).press("Enter"))
        expect(failure(tab)).to_contain_text(f"{box} must be {allowed}")
        expect(failure(tab)).to_contain_text(re.compile(rf"not '?{text}'?\."))
        expect(failure(tab)).to_be_in_viewport()
    assert not [record for record in caplog.records if record.exc_info]


def test_idle_tabs_hold_no_connection_and_a_closed_one_stops_its_work(site):
    """A browser gives all its tabs together six connections to a host."""
    others = [site.page.context.new_page() for _ in range(6)]
    for other in others:
        other.goto(site.relay.address)
        expect(field(other, "Prompt").first).to_have_value("red apple")
    site.page.bring_to_front()
    run(tab := generate_tab(site, prompt="pizza"))
    expect(tab.get_by_role("heading", level=2)).to_have_text("pizza")
    expect(status(tab)).to_have_text("Done")

    others[0].bring_to_front()
    tab = generate_tab(SimpleNamespace(page=others[0]), "held", "ar")
    tab.locator(".vg-start").click()
    expect(status(tab)).to_have_text("Drawing, 50%")
    for other in others:
        other.close()
    until(lambda: site.service.worker.load() == [])


def test_a_search_finds_synonyms_first_and_says_when_nothing_matches(site):
    tab = generate_tab(site)
    tab.get_by_text("All 320 subjects").click()
    box, found = field(tab, "Search the subjects"), tab.locator(".vg-subjects .vg-chip:visible")
    box.fill("qzx")
    expect(tab.locator(".vg-subjects").get_by_role("status")).to_contain_text("No match")
    expect(found).to_have_count(0)
    box.fill("Car")
    expect(tab.get_by_text("No match")).to_have_count(0)
    expect(found).to_contain_text(["automobile", "police car", "taxi", "carrot"])  # in this order
    box.press("Enter")
    expect(field(tab, "Prompt")).to_have_value("automobile")


def test_the_keyboard_works_the_lists_on_a_phone_in_the_dark(site):
    tab, keys = race_tab(site, "ar", "ar", "mini", size=PHONE), site.page.keyboard
    site.page.evaluate("document.body.classList.add('dark')")
    field(tab, "Model").focus()
    for name in ("Seed", "Left", "Left options", "Right", "Right options"):
        keys.press("Tab")
        expect(field(tab, name)).to_be_focused()
        expect(tab.locator("select:open")).to_have_count(0)
    keys.press("Shift+Tab")
    keys.press("ArrowDown")
    expect(field(tab, "Right")).to_have_value("exact")
    expect(field(tab, "Right")).to_have_css("color-scheme", "dark")  # which its open list follows
    shown = Image.open(io.BytesIO(field(tab, "Right").screenshot())).convert("L")
    darkest, lightest = shown.crop((8, 8, 80, shown.height - 8)).getextrema()
    field(tab, "Left").focus()
    for key in ("Space", "ArrowDown"):
        keys.press(key)
    expect(tab.locator("select:open")).to_have_count(1)
    keys.press("Tab")
    expect(tab.locator("select:open")).to_have_count(0)
    site.page.evaluate("document.body.classList.remove('dark')")
    assert darkest < 40 and lightest > 180


def test_on_a_low_screen_the_verdict_comes_into_view_and_is_announced(site):
    tab = race_tab(site, "ar", "exact", "held", size={"width": 1366, "height": 650}, prompt="fox")
    tab.locator(".vg-start").click()
    expect(status(tab)).to_contain_text("Timing")
    spoken = tab.locator(".vg-spoken[role=status]")
    expect(spoken).to_be_empty()
    tab.get_by_text("Sampling", exact=True).click()
    field(tab, "Negative prompt").scroll_into_view_if_needed()
    site.held.free.set()
    expect(tab.locator(".vg-comparison")).to_be_in_viewport(ratio=1)
    expect(spoken).to_contain_text("fewer steps with exact. Identical in every pixel")


def pipes(site):
    return [(name, served.pipe) for name, served in site.service.models.items()]


def test_from_the_keyboard_to_a_download(site, mini, tmp_path):
    tab, keys = generate_tab(site, method="exact:window=2", images=2), site.page.keyboard
    tab.get_by_role("button", name=mini.model.examples[1], exact=True).click()
    expect(field(tab, "Prompt")).to_have_value(mini.model.examples[1])
    choose(tab, "Method", "sjd")
    expect(tab.get_by_text("SJD", exact=True)).to_be_visible()
    expect(field(tab, "Method options")).to_have_value("window=2")  # typed before the method

    field(tab, "Method").focus()
    keys.type("zipa")
    keys.press("Tab")
    keys.press("ControlOrMeta+a")
    keys.type("w")
    expect(tab.get_by_text("ZipAR", exact=True)).to_be_visible()  # the server has replied
    keys.type("indow=4")
    expect(field(tab, "Method options")).to_have_value("window=4")

    field(tab, "Seed").fill("13")
    run(tab, lambda: field(tab, "Seed").press("Enter"))
    expect(status(tab)).to_have_text("Done")
    name = download(tab.get_by_role("link", name="PNG").nth(1), path := tmp_path / "image.png")
    assert name == "rocket-14.png"
    expected = mini("rocket", method="zipar:window=4", seed=14)
    assert read_settings(path) == expected.settings[0]
    assert Image.open(path).tobytes() == expected.images[0].tobytes()


@pytest.mark.parametrize("name", ["Generate", "Race"])
def test_on_a_phone_the_progress_and_the_result_are_in_view(site, name):
    if name == "Generate":
        tab = generate_tab(site, "held", size=PHONE)
    else:
        tab = race_tab(site, "zipar:window=1", "zipar:window=2", "held", size=PHONE, prompt="fox")
    site.page.evaluate("scrollTo(0, 0)")
    start = tab.locator(".vg-start")
    start.click()
    expect(status(tab)).to_have_text(re.compile("Drawing|Timing"))
    expect(start).to_have_attribute("aria-busy", "true")
    assert start.evaluate("button => getComputedStyle(button, '::before').width") == "15px"
    for part in (status(tab), tab.get_by_role("button", name="Stop")):
        expect(part).to_be_in_viewport(ratio=1)
    site.held.free.set()
    expect(start).to_have_attribute("aria-busy", "false")
    expect(status(tab)).to_have_text("Done")
    for part in tab.locator("figure > .vg-frame, .vg-comparison").all():
        expect(part).to_be_in_viewport(ratio=0.99)
    assert site.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_drafter_is_offered_and_its_passes_are_shown(site):
    tab = generate_tab(site, method="exact")
    choose(tab, "Method", "exact:draft=mini-drafter")
    run(tab)
    expect(tab.locator("figcaption")).to_contain_text(re.compile(r"\d+ draft passes"))


def test_the_advice_is_the_demos_own_limit(site):
    tab = generate_tab(site, method="exact:window=1000")
    run(tab)
    expect(failure(tab)).to_contain_text("The nearest valid value is 64.")
    expect(tab.locator(".vg-mistake")).to_contain_text("The nearest valid value is 64.")


def test_a_mistake_leaves_the_results_and_goes_when_it_is_mended(site):
    tab = generate_tab(site, size=PHONE, prompt="rocket on bleu")
    run(tab)
    expect(tab.locator(".vg-note")).to_contain_text("'bleu' (nearest: on blue")

    field(tab, "Prompt").fill("rokcet")
    run(tab)
    expect(failure(tab)).to_contain_text("(nearest: rocket")
    expect(failure(tab)).to_be_in_viewport(ratio=1)
    expect(failure(tab)).not_to_contain_text(re.compile("`|--model"))
    expect(tab.get_by_role("link", name="PNG")).to_have_count(1)
    assert site.page.locator(".toast-body").count() == 0

    tab.get_by_role("button", name="Browse what it can draw").click()
    site.page.keyboard.type("PENG")
    expect(tab.locator(".vg-subjects .vg-chip:visible")).to_have_text(["penguin"])
    site.page.keyboard.press("Enter")
    run(tab, lambda: site.page.keyboard.press("Enter"))
    expect(tab.get_by_role("heading", level=2)).to_have_text("penguin")
    expect(failure(tab)).to_have_count(0)


def test_text_stays_text_at_any_length(site):
    prompt = "fox <q>zz</q> \"' ${6*7} {{value}} `"
    tab = generate_tab(site, prompt=prompt)
    run(tab, lambda: field(tab, "Prompt").press("Enter"))
    expect(tab.get_by_role("heading", level=2)).to_have_text(prompt)
    expect(tab.get_by_role("alert").first).to_contain_text("'zz'")

    field(tab, "Prompt").fill("<q>zz</q>")
    run(tab)
    expect(failure(tab)).to_contain_text("'<q>zz</q>'")
    assert site.page.locator("q").count() == 0

    field(tab, "Prompt").fill("fox " * 30_000)
    run(tab)
    expect(failure(tab)).to_contain_text("limit is 1,000 characters")
    assert len(field(tab, "Prompt").input_value()) == 120_000


def test_a_press_during_a_drawing_restarts_it_and_stop_ends_it(site):
    tab = generate_tab(site, "held", "ar")
    for prompt in ("fox", "rocket"):
        field(tab, "Prompt").fill(prompt)
        tab.get_by_role("button", name="Generate").click()
        expect(tab.get_by_role("heading", level=2)).to_have_text(prompt)
        expect(status(tab)).to_have_text("Drawing, 50%")
    expect(tab.locator("figure > .vg-frame img")).to_have_count(1)
    expect(tab.locator(".vg-start")).to_have_attribute("aria-busy", "true")
    assert site.service.worker.load() == ["running"]

    tab.get_by_role("button", name="Stop").click()
    expect(status(tab)).to_have_text("Stopped")
    expect(tab.locator(".vg-start")).to_have_attribute("aria-busy", "false")
    expect(tab.get_by_role("link", name="PNG")).to_have_count(0)
    until(lambda: site.service.worker.load() == [])


def test_a_redrawn_picture_comes_with_what_draws_it_again(site, mini, vargen, tmp_path):
    tab, keys = generate_tab(site, method="exact", seed="5"), site.page.keyboard
    run(tab)
    expect(tab.locator(".vg-window")).to_have_text(re.compile(r"chose window \d+"))
    tab.get_by_role("button", name="Edit").click()
    dialog = tab.get_by_role("dialog")
    expect(dialog.get_by_role("button", name="Redraw")).to_be_disabled()

    dialog.get_by_label("Brush").fill("1")
    box, mouse = dialog.locator("canvas").bounding_box(), site.page.mouse
    cell = box["width"] / 16
    mouse.move(box["x"] + 2.5 * cell, box["y"] + 12.5 * cell)
    mouse.down()
    mouse.move(box["x"] + 13.5 * cell, box["y"] + 12.5 * cell)
    mouse.up()
    for key in ("ArrowDown", "Space", "Shift+ArrowRight"):  # from the middle, at row and column 8
        keys.press(key)
    expect(dialog.locator("output")).to_have_text("14 of 256 cells")
    dialog.get_by_label("Redraw as").fill("pizza")
    run(tab, lambda: keys.press("Enter"))
    expect(dialog).to_be_hidden()

    for text in ("PNG", "Original", "Mask"):
        name = download(tab.get_by_role("link", name=text), tmp_path / "saved")
        (tmp_path / "saved").rename(tmp_path / name)
    original, mask = (Image.open(f"pizza-redrawn-5-{one}.png") for one in ("original", "mask"))
    assert original.tobytes() == mini("fox", seed=5).images[0].tobytes()
    assert read_settings("pizza-redrawn-5-original.png").seed == 5
    painted = np.zeros((16, 16), np.uint8)
    painted[12, 2:14] = painted[9, 8:10] = 255
    assert np.array_equal(mask, painted.repeat(4, 0).repeat(4, 1))

    again = vargen(*tab.locator(".vg-origin code").inner_text().split()[1:])
    assert "Warning" not in again.err
    redrawn = Image.open("pizza-redrawn-5.png").tobytes()
    assert Image.open(again.lines[0]).tobytes() == redrawn != original.tobytes()
    assert Image.composite(Image.open(again.lines[0]), original, mask).tobytes() == redrawn


def paint(tab, prompt):
    """Open the last picture's editor, and paint its middle."""
    tab.get_by_role("button", name="Edit").last.click()
    tab.page.keyboard.press("Space")
    field(tab, "Redraw as").fill(prompt)


def test_cancelling_an_edit_leaves_the_prompt(site):
    run(tab := generate_tab(site))
    for leave in (tab.get_by_role("button", name="Cancel").click, lambda: tab.press("Escape")):
        paint(tab, "pizza")
        leave()
        expect(tab.get_by_role("dialog")).to_be_hidden()
        expect(field(tab, "Prompt")).to_have_value("fox")


@pytest.mark.parametrize("end", ["Stopped", "Done"])
def test_the_original_can_be_had_back_after_a_redraw(site, end):
    run(tab := generate_tab(site, method="ar", images=2))
    links = tab.get_by_role("link", name="PNG")
    before = [link.get_attribute("href") for link in links.all()]
    seed = tab.locator("figcaption").last.get_by_text("seed").inner_text()
    choose(tab, "Model", "held")
    paint(tab, "pizza")
    tab.get_by_role("button", name="Redraw").click()
    expect(status(tab)).to_contain_text("Drawing")
    site.held.free.set() if end == "Done" else tab.get_by_role("button", name="Stop").click()
    expect(status(tab)).to_have_text(end)
    expect(tab.get_by_role("link", name="Original")).to_have_attribute("href", before[1])

    tab.get_by_role("button", name=f"Back to the original, {seed}").click()
    expect(tab.get_by_role("heading", level=2)).to_have_text("fox")
    assert [link.get_attribute("href") for link in links.all()] == before
    expect(tab.get_by_role("button", name="Edit")).to_have_count(2)


def test_a_race_against_itself_has_no_winner_and_two_file_names(site, tmp_path):
    tab = race_tab(site, "ar", "ar", seed="3")
    run(tab)
    comparisons = tab.locator(".vg-comparison b")
    expect(comparisons).to_have_text(["About the same time", "Same steps", "Identical"])
    names = [download(link, tmp_path / "x") for link in tab.get_by_role("link", name="PNG").all()]
    assert names == ["a-left-ar-3.png", "a-right-ar-3.png"]


def test_the_faster_method_is_named_on_the_left_too(site, monkeypatch):
    def timed_by_steps(*arguments, race=racing.race):
        return tuple(replace(lane, runs=(len(lane.times),)) for lane in race(*arguments))

    monkeypatch.setattr(racing, "race", timed_by_steps)
    tab = race_tab(site, "zipar:window=1", "ar")
    run(tab)
    expect(tab.locator(".vg-comparison p")).to_contain_text(
        ["× faster with zipar:window=1 on cpu", "× fewer steps with zipar:window=1"]
    )


def test_the_race_is_replayed_by_the_measured_times(site):
    tab = race_tab(site, "ar", "exact:window=8")
    run(tab)
    expect(tab.get_by_text("Identical", exact=True)).to_be_visible()

    # Stop the page's clock at the moment when plain sampling had taken 16 of its 64 steps.
    plain = tab.locator(".vg-lane").first
    times = plain.evaluate("lane => JSON.parse(lane.dataset.replay).times")
    site.page.evaluate("window.moment = 0; performance.now = () => window.moment; null")
    tab.get_by_role("button", name="Replay in real time").click()
    expect(tab.get_by_role("button", name="Replay in real time", pressed=True)).to_be_visible()
    site.page.evaluate("moment => { window.moment = moment }", 500 * (times[15] + times[16]))
    expect(plain.locator(".vg-steps")).to_have_text("16")
    for canvas in plain.locator("canvas").all():
        expect(canvas).to_be_visible()
        assert canvas.evaluate(PAINTED) == 0.25
    site.page.evaluate("delete performance.now")
    expect(plain.locator(".vg-steps")).to_have_text("64")
    expect(plain.locator("img").first).to_be_visible()


def test_the_report_runs_no_script_and_its_table_fills_a_phone(site):
    report = open_tab(site, "Benchmark", size=PHONE).frame_locator("iframe")
    expect(report.locator("h6")).to_have_text('A "report" & more')
    table = report.locator(".scroll:has(table)").first
    expect(table).to_be_visible()
    assert table.bounding_box()["width"] >= PHONE["width"] - 20  # less a scroll bar
    table.evaluate("table => { table.scrollLeft = 1000 }")
    name = table.locator("tbody th").first.bounding_box()
    assert 0 <= name["x"] < name["x"] + name["width"] < PHONE["width"] / 2


def test_the_empty_benchmark_tab_says_what_is_downloaded():
    text = views.render("benchmark", report=None, style="")
    assert "--features none --no-clip" in text and "downloads 88 MB" in text


def test_a_drawing_ends_when_the_server_dies(site):
    """It comes last, as the page loses its session."""
    tab = generate_tab(site, "held", "ar")
    tab.get_by_role("button", name="Generate").click()
    expect(status(tab)).to_have_text("Drawing, 50%")
    site.relay.cut()
    expect(failure(tab)).to_contain_text("server did not answer")
    expect(status(tab)).to_have_text("Stopped")
    expect(tab.locator(".vg-start")).to_have_attribute("aria-busy", "false")
