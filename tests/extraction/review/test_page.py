"""End-to-end tests of a `constrain review` subprocess and its page in headless Chromium."""

import datetime
import json
import os
import re
import shutil
import subprocess
import sys

import httpx
import openpyxl
import pytest
from playwright.sync_api import expect, sync_playwright

from support import sample_documents
from support.scripted_model import ScriptedModel, create_logits_function, get_last_user_text

pytestmark = pytest.mark.slow

HTML_INJECTION_TEXT = "🐙 </script><img src=x onerror=\"document.title='run'\"><!-- $style"
FIELDS = "supplier,day:date,state:paid|due,lines[what,price:number]"


@pytest.fixture
def model():
    def get_answer(prompt):
        text = get_last_user_text(prompt)
        lines = re.findall(r"(\w+) \| (\d+\.\d\d)", text)
        supplier = re.search(r"\w+ Ltd|$", text)[0] or "Nobody"
        items = [{"what": description, "price": float(price)} for description, price in lines]
        value = {"supplier": supplier, "day": None, "state": None, "lines": items}
        return json.dumps(value, ensure_ascii=False)

    return ScriptedModel(create_logits_function(get_answer))


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if executable_path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    offline_flags = ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=offline_flags)


class ReviewServerProcess:
    """A `constrain review` subprocess that can be killed and restarted."""

    process = None

    def start(self, output="out.jsonl"):
        command = [sys.executable, "-m", "constrain", "review", output, "--no-browser"]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        first_log_line = self.process.stderr.readline()
        assert first_log_line.startswith("Review at "), first_log_line + self.process.stderr.read()
        self.url = first_log_line.split()[-1]
        return self.url

    def kill(self):
        if self.process is not None:
            self.process.kill()
            assert "Traceback" not in self.process.communicate()[1]
            self.process = None


@pytest.fixture
def server():
    review_server = ReviewServerProcess()
    yield review_server
    review_server.kill()


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a URL in a new tab. Teardown fails on any uncaught JS error."""
    context = browser.new_context(viewport={"width": 1280, "height": 800}, locale="en-US")
    context.set_default_timeout(15_000)
    expect.set_options(timeout=15_000)
    page_errors = []

    def open_url(url):
        page = context.new_page()
        page.on("pageerror", page_errors.append)
        page.goto(url)
        page.wait_for_selector("#fields fieldset")
        return page

    yield open_url
    context.close()
    assert page_errors == []


@pytest.fixture
def extraction_output(run_cli, tmp_path):
    (tmp_path / "in").mkdir()
    texts = {
        "a": "Acme Ltd\nDesk | 5.00\nLamp | 7.00",
        "b": "Bolt Ltd, Café, 5 May 2020",
        "c": HTML_INJECTION_TEXT,
    }
    for name, text in texts.items():
        (tmp_path / "in" / f"{name}.txt").write_text(text, encoding="utf-8")
    assert run_cli("extract", "in", "--fields", FIELDS, "-o", "out.jsonl")[0] == 1


@pytest.fixture
def page(extraction_output, server, open_page):
    return select_record(open_page(server.start()), "a.txt")


def select_record(page, label):
    page.click(f".row[title='{label}']")
    expect(page.locator("#title")).to_contain_text(label)
    return page


def get_field(page, name):
    return page.locator("#fields").get_by_label(name, exact=True)


def wait_until_saved(page):
    expect(page.locator("#saving")).to_have_text("All saved")


def mark_as_right(page, expected_checked_count):
    # The page ignores an approval until the record has been displayed for MIN_DISPLAY_MS.
    page.wait_for_timeout(600)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#count")).to_contain_text(f"{expected_checked_count} of")


def get_row_labels(page):
    return page.locator(".row > div:first-child")


@pytest.fixture
def export_sheets(run_cli, tmp_path):
    """Return a function that exports a workbook and returns its data rows by sheet name."""

    def run_export(expected_status=0, output="out.jsonl"):
        assert run_cli("export", output, "-o", "out.xlsx", "--overwrite")[0] == expected_status
        return {
            sheet.title: list(sheet.values)[1:]
            for sheet in openpyxl.load_workbook(tmp_path / "out.xlsx")
        }

    return run_export


def test_directory_is_extracted_reviewed_and_exported(
    run_cli, server, open_page, export_sheets, tmp_path
):
    (tmp_path / "in").mkdir()
    files = {
        "a.pdf": sample_documents.create_positioned_pdf(
            (72, 700, "Acme Ltd"), (72, 600, "Desk"), (300, 600, "5.00")
        ),
        "b.jpg": sample_documents.save_to_bytes(
            sample_documents.create_text_image("Bolt Ltd", "Bread\t4.20"), "jpeg"
        ),
        "c.eml": sample_documents.create_email("From Crane Ltd"),
    }
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    assert run_cli("extract", "in", "--fields", FIELDS, "-o", "out.jsonl")[0] == 0
    page = select_record(open_page(server.start()), "b.jpg")
    get_field(page, "price").click()
    page.wait_for_function("() => document.querySelector('#page-image img').naturalWidth === 760")
    expect(page.locator(".bbox.focused")).to_have_attribute("title", "price")
    get_field(page, "price").fill("4.25")
    expect(page.locator(".bbox")).to_have_count(2)

    select_record(page, "a.pdf")
    page.wait_for_function("() => document.querySelector('#page-image img').naturalHeight === 2000")
    server.kill()
    expect(page.locator("#alert")).to_contain_text("not responding")
    get_field(page, "day").fill("2026-02-03")
    server.start()
    expect(page.locator("#alert")).to_be_hidden()
    get_field(page, "state").select_option(label="due")
    page.click("text=Add to lines")
    expect(get_field(page, "what").nth(1)).to_be_focused()
    page.keyboard.type("Lamp")
    page.get_by_label("Remove lines 1").click()
    expect(get_field(page, "what")).to_have_count(1)
    mark_as_right(page, 1)
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(tmp_path / "downloaded.xlsx")
    server.kill()

    sheets = export_sheets()
    assert [row[:5] for row in sheets["records"]] == [
        ("a.pdf", "ok", "Acme Ltd", datetime.datetime(2026, 2, 3), "due"),
        ("b.jpg", "ok", "Bolt Ltd", None, None),
        ("c.eml", "ok", "Crane Ltd", None, None),
    ]
    assert sheets["lines"] == [("a.pdf", 1, "Lamp", None), ("b.jpg", 1, "Bread", 4.25)]
    assert (
        list(openpyxl.load_workbook(tmp_path / "downloaded.xlsx")["lines"].values)[1:]
        == sheets["lines"]
    )
    log = run_cli(
        "extract", "in", "--fields", FIELDS, "--examples", "out.jsonl", "--expected", "out.jsonl"
    )[2]
    assert 'a.pdf state: expected "due", got null' in log


def test_edit_persists_after_navigation_and_reload(page):
    navigation_actions = [
        lambda: select_record(page, "b.txt"),
        lambda: [page.keyboard.press(key) for key in ("Escape", "j")],
        lambda: (page.fill("#search", "bolt"), page.fill("#search", "")),
        page.reload,
    ]
    for index, navigate in enumerate(navigation_actions):
        get_field(page, "supplier").fill(f"Firm {index}")
        navigate()
        select_record(page, "c.txt")
        select_record(page, "a.txt")
        expect(get_field(page, "supplier")).to_have_value(f"Firm {index}")


def test_corrections_persist_after_schema_change_and_directory_move(
    page, server, open_page, run_cli, tmp_path
):
    get_field(page, "supplier").fill("Acme Limited")
    mark_as_right(page, 1)
    server.kill()
    run_cli(
        "extract",
        "in",
        "--fields",
        FIELDS.replace("supplier", 'supplier "who"'),
        "-o",
        "out.jsonl",
        "--overwrite",
    )
    (tmp_path / "moved").mkdir()
    for path in [tmp_path / "in", *tmp_path.glob("out.*")]:
        path.rename(tmp_path / "moved" / path.name)
    page = select_record(open_page(server.start("moved/out.jsonl")), "a.txt")
    expect(page.locator("#count")).to_have_text("1 of 3 checked")
    expect(get_field(page, "supplier")).to_have_value("Acme Limited")
    expect(page.locator("#text")).to_contain_text("Desk")

    (tmp_path / "moved/in/a.txt").write_text("Zinc Ltd")
    run_cli("extract", "moved/in", "--fields", FIELDS, "-o", "moved/out.jsonl", "--overwrite")
    expect(page.locator("#alert")).to_contain_text("another text")
    page.locator(".row", has_text="check again").click()
    expect(page.locator("#title")).to_have_text("a.txt · check again")
    expect(get_field(page, "supplier")).to_have_value("Zinc Ltd")
    expect(page.locator("#fields")).to_contain_text("Acme Limited")


def test_edits_from_two_tabs_are_merged(page, server, open_page, export_sheets):
    other_page = select_record(open_page(server.url), "a.txt")
    get_field(page, "supplier").fill("One")
    get_field(other_page, "state").select_option(label="paid")
    expect(get_field(other_page, "supplier")).to_have_value("One")
    wait_until_saved(other_page)
    assert export_sheets()["records"][0][2:5] == ("One", None, "paid")


def test_invalid_value_is_saved_as_draft_with_visible_error(page, export_sheets):
    get_field(page, "supplier").fill("null")
    get_field(page, "price").nth(1).fill("7,5x")
    expect(page.locator(".validation-error:visible")).to_contain_text("Example: 1234.5")
    get_field(page, "day").click(position={"x": 15, "y": 10})
    page.keyboard.type("02302026")
    expect(page.get_by_text("This date is incomplete or invalid")).to_be_in_viewport()
    page.reload()
    expect(get_field(page, "price").nth(1)).to_have_value("7,5x")
    mark_as_right(page, 0)
    expect(get_field(page, "price").nth(1)).to_be_focused()
    sheets = export_sheets(expected_status=1)
    assert sheets["records"][0][1:3] == ("doubtful", None) and sheets["lines"][1][3] == 7


def test_page_and_export_both_reject_time_without_offset(
    run_cli, server, open_page, export_sheets, model
):
    schema = {
        "properties": {"at": {"type": ["string", "null"], "format": "time"}},
        "required": ["at"],
    }
    model.logits_function = create_logits_function(lambda _: '{"at": null}')
    run_cli("extract", "in.csv", "--schema", json.dumps(schema), "-o", "out.jsonl")
    page = select_record(open_page(server.start()), "a")
    get_field(page, "at").fill("14:30:00")
    expect(page.locator(".validation-error:visible")).to_contain_text("14:30:00Z")
    assert [row[1] for row in export_sheets(expected_status=1)["records"]] == [
        "doubtful",
        "doubtful",
        "empty",
    ]


def test_double_click_and_key_repeat_each_approve_one_record(page):
    select_record(page, "c.txt").wait_for_timeout(600)
    page.dblclick("#check", delay=100)
    expect(page.locator("#title")).to_contain_text("a.txt")
    page.wait_for_timeout(600)
    page.focus("#check")
    for _ in range(12):
        page.keyboard.down("Enter")
        page.wait_for_timeout(100)
    wait_until_saved(page)
    expect(page.locator("#count")).to_have_text("2 of 3 checked")


def test_undo_and_redo_apply_one_edit_per_step(page):
    get_field(page, "supplier").fill("Right")
    get_field(page, "what").first.click()
    page.keyboard.type(" typo")
    wait_until_saved(page)
    page.click("#undo")
    expect(get_field(page, "what").first).to_have_value("Desk")
    expect(get_field(page, "supplier")).to_have_value("Right")
    page.keyboard.press("Control+z")
    expect(page.locator("#title")).to_have_text("a.txt · ok")
    page.click("#redo")
    expect(get_field(page, "supplier")).to_have_value("Right")


def test_page_shows_warnings_searches_and_copies_selection(page):
    expect(get_row_labels(page)).to_have_text(["c.txt", "a.txt", "b.txt"])
    select_record(page, "c.txt")
    expect(page.locator(".warning:visible")).to_have_text("'Nobody' is not in the text")
    assert (
        page.text_content("#text") == HTML_INJECTION_TEXT and not page.locator("#text img").count()
    )
    page.fill("#search", "supplier")
    expect(get_row_labels(page)).to_have_count(0)
    page.fill("#search", "CAFE")
    expect(get_row_labels(page)).to_have_text(["b.txt"])
    expect(page.locator("mark.search-match")).to_have_text("Café")

    get_field(page, "day").focus()
    page.evaluate(
        """() => {
          const lastNode = document.getElementById("text").lastChild;
          getSelection().setBaseAndExtent(lastNode, 2, lastNode, lastNode.length);
        }"""
    )
    page.dispatch_event("#text", "mouseup")
    expect(get_field(page, "day")).to_have_value("2020-05-05")


def test_failed_record_is_prefilled_from_raw_output(extraction_output, server, open_page, tmp_path):
    first_line, *other_lines = (tmp_path / "out.jsonl").read_text().splitlines()
    failure = {"status": "error", "value": None, "error": "cut", "raw_output": '{"supplier":"Acm'}
    (tmp_path / "out.jsonl").write_text(
        "\n".join([json.dumps(json.loads(first_line) | failure), *other_lines])
    )
    expect(get_field(open_page(server.start()), "supplier")).to_have_value("Acm")


def test_server_rejects_unauthorized_requests_and_deduplicates_edits(extraction_output, server):
    url = server.start()
    origin = url.rsplit("/", 2)[0]
    with httpx.Client(trust_env=False) as client:
        key = client.get(f"{url}records").json()["rows"][0][0]
        edit = {"name": "1", "key": key, "action": "add", "path": ["lines"]}
        rejected_responses = [
            client.get(f"{origin}/guess/records"),
            client.get(f"{url}records", headers={"Host": "rebound.example"}),
            client.get(f"{url}records", headers={"Origin": "http://other.example"}),
            client.post(f"{url}edit", json=edit),
        ]
        assert [response.status_code for response in rejected_responses] == [403] * 4
        assert client.get(f"{url}page", params={"key": "../s.json", "number": 1}).status_code == 400
        # The page resends an edit if it receives no response, so edits must be idempotent.
        for _ in range(2):
            response_body = client.post(f"{url}edit", json=edit, headers={"Origin": origin}).json()
        assert len(response_body["record"]["fields"]["members"][-1]["members"]) == 1


def test_standalone_page_is_searchable_and_read_only(
    extraction_output, run_cli, open_page, tmp_path
):
    assert run_cli("review", "out.jsonl", "-o", "review.html")[0] == 0
    page = open_page((tmp_path / "review.html").as_uri())
    assert (
        page.text_content("#text") == HTML_INJECTION_TEXT and page.title() == "Review of out.jsonl"
    )
    page.fill("#search", "lamp")
    expect(get_field(page, "supplier")).to_have_value("Acme Ltd")
    expect(get_field(page, "supplier")).not_to_be_editable()
    expect(page.locator("#check")).to_be_hidden()


def get_text_coordinates(page, substring):
    """Return the left x, right x and center y coordinates of `substring` in the source text."""
    return page.evaluate(
        """(substring) => {
          const walker = document.createTreeWalker(document.getElementById("text"), 4);
          while (!walker.nextNode().data.includes(substring));
          const range = new Range();
          const start = walker.currentNode.data.indexOf(substring);
          range.setStart(walker.currentNode, start);
          range.setEnd(walker.currentNode, start + substring.length);
          const rect = range.getBoundingClientRect();
          return [rect.left, rect.right, rect.top + rect.height / 2];
        }""",
        substring,
    )


def test_rerun_preserves_edit_and_updates_other_fields(page, run_cli, model, export_sheets):
    get_field(page, "state").select_option(label="paid")
    wait_until_saved(page)
    new_value = {"supplier": "Acme", "day": None, "state": None, "lines": []}
    model.logits_function = create_logits_function(lambda _: json.dumps(new_value))
    run_cli("extract", "in", "--fields", FIELDS, "-o", "out.jsonl", "--overwrite")
    first_row = export_sheets()["records"][0]
    assert (first_row[2:5], first_row[-1]) == (("Acme", None, "paid"), False)


def test_slow_drag_after_edit_copies_only_selected_text(page):
    get_field(page, "supplier").fill("Other")
    get_field(page, "price").first.focus()
    left, right, center_y = get_text_coordinates(page, "7.00")
    page.mouse.move(left + 1, center_y)
    page.mouse.down()
    for step in range(1, 5):
        page.wait_for_timeout(400)
        page.mouse.move(left + (right - left) * step / 4, center_y)
    page.mouse.up()
    expect(get_field(page, "price").first).to_have_value("7.0")


@pytest.mark.parametrize("restart_server", [False, True])
def test_edits_are_queued_while_record_is_missing(
    page, server, tmp_path, export_sheets, restart_server
):
    output = tmp_path / "out.jsonl"
    first_line, *other_lines = output.read_text().splitlines(keepends=True)
    get_field(page, "supplier").fill("")
    page.keyboard.type("Ac")
    output.write_text("".join(other_lines))
    if restart_server:
        server.kill()
        server.start()
    expect(page.locator("#alert")).to_contain_text("not in the output")
    page.keyboard.type("me Inc")
    output.write_text("".join([first_line, *other_lines]))
    wait_until_saved(page)
    expect(page.locator("#title")).to_contain_text("a.txt")
    assert [row[2] for row in export_sheets()["records"]] == ["Acme Inc", "Bolt Ltd", "Nobody"]


def test_undo_of_removal_preserves_edit_from_other_tab(page, server, open_page, export_sheets):
    other_page = select_record(open_page(server.url), "a.txt")
    get_field(other_page, "what").nth(1).fill("Big")
    page.get_by_label("Remove lines 1").click()
    expect(get_field(page, "what")).to_have_count(1)
    other_page.keyboard.type(" lamp")
    wait_until_saved(other_page)
    page.click("#undo")
    expect(get_field(page, "what")).to_have_count(2)
    assert [row[2] for row in export_sheets()["lines"]] == ["Desk", "Big lamp"]


def test_edited_record_stays_in_filtered_list(page):
    page.select_option("#filter", label="Doubtful and failed")
    expect(get_row_labels(page)).to_have_text(["c.txt"])
    get_field(select_record(page, "c.txt"), "supplier").fill("Somebody")
    page.wait_for_timeout(2500)
    expect(get_row_labels(page)).to_have_text(["c.txt"])


def test_search_covers_all_texts_after_rerun(page, run_cli):
    run_cli("extract", "in", "--fields", FIELDS, "-o", "out.jsonl", "--overwrite")
    page.fill("#search", "may 2020")
    expect(get_row_labels(page)).to_have_text(["b.txt"])


def test_double_clicks_cause_no_extra_edits(page, export_sheets):
    get_field(page, "supplier").click()
    page.keyboard.press("Escape")
    left, _, center_y = get_text_coordinates(page, "Lamp")
    page.mouse.dblclick(left + 3, center_y)
    page.get_by_label("Remove lines 1").dblclick(delay=150)
    wait_until_saved(page)
    sheets = export_sheets()
    assert (sheets["records"][0][2], [row[2] for row in sheets["lines"]]) == ("Acme Ltd", ["Lamp"])


def test_download_includes_last_keystrokes_and_warns_of_invalid_item(page, tmp_path):
    page.click("text=Add to lines")
    expect(get_field(page, "what")).to_have_count(3)
    get_field(page, "price").nth(2).fill("some")
    get_field(page, "what").first.fill("")
    page.keyboard.type("A very large desk")
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(tmp_path / "downloaded.xlsx")
    lines = list(openpyxl.load_workbook(tmp_path / "downloaded.xlsx")["lines"].values)[1:]
    assert [row[2] for row in lines] == ["A very large desk", "Lamp"]
    expect(page.locator("#alert")).to_contain_text("Not all edits are in the workbook")


def test_damaged_pdf_shows_error_and_no_page_image(run_cli, server, open_page, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.pdf").write_bytes(b"%PDF-1.4 and no more")
    run_cli("extract", "in", "--fields", FIELDS, "-o", "out.jsonl")
    page = open_page(server.start())
    expect(page.locator("#notice")).to_contain_text("damaged")
    expect(page.locator("#page-image img")).to_have_count(0)


def test_keyboard_selection_amount_parsing_and_set_aside_are_exported(page, export_sheets):
    get_field(page, "price").first.fill("1.234,50 €")
    get_field(page, "supplier").focus()
    for key in ("F2", "x", *["Shift+ArrowRight"] * 4, "Enter"):
        page.keyboard.press(key)
    expect(get_field(page, "supplier")).to_have_value("Acme")
    page.click("#aside")
    expect(page.locator("#title")).to_contain_text("b.txt")
    sheets = export_sheets()
    assert (sheets["records"][0][1:3], sheets["lines"][0][3]) == (("aside", "Acme"), 1234.5)
