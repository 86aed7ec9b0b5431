"""The console and the API reference, in headless Chromium."""

import os
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from support import contexts
from support.api import Api, grant
from support.contexts import Memory

HOSTILE = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>"
SIZES = {"acme": 1040, "globex": 610, "initech": 330, "hooli": 270, "umbrella": 120, "wonka": 45}
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
expect.set_options(timeout=30_000)


@pytest.fixture
def page(chromium):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        page, faults = browser.new_page(viewport={"width": 1100, "height": 560}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda it: re.match("http://127.0.0.1|data:", it.url) or faults.append(it)
        )
        yield page
        browser.close()
    assert faults == []


def sign_in(page, api):
    page.goto(f"{api.url}/ui")
    page.get_by_label("API key").fill(api.key)
    page.get_by_role("button", name="Sign in").click()


def follow(page, *links):
    for name in links:
        page.get_by_role("link", name=name, exact=True).click()


def test_an_administrator_browses_searches_and_makes_a_key(page, serve, directory, tmp_path):
    admin = serve(directory).admin
    memory = Memory(admin, contexts.create(admin, name="contexts"))
    for tenant, size in SIZES.items():
        memory.add(
            *({"tenant": tenant, "text": f"note {n}", "embedding": [n, 0]} for n in range(size))
        )
    admin.table("contexts", "optimize")
    main = page.get_by_role("main")

    sign_in(page, Api(admin.url, "wrong"))
    expect(page.get_by_role("alert")).to_be_visible()
    sign_in(page, admin)
    follow(page, "contexts")
    expect(main).to_contain_text("2,415Rows300Median")
    expect(main).to_contain_text("2.6×Skew")  # noqa: RUF001
    page.screenshot(path=tmp_path / "console.png")

    follow(page, "tenant=acme")
    page.get_by_label("Vector").fill("700, 0")
    page.get_by_role("button", name="Search").click()
    expect(page.get_by_role("row").nth(1)).to_contain_text("note 700")
    page.get_by_label("Vector").fill("")
    page.get_by_label("Words").fill("77")
    page.get_by_role("button", name="Search").click()
    expect(page.get_by_role("row")).to_have_count(2)
    page.screenshot(path=tmp_path / "search.png")
    for tab, shown in [
        ("Schema", "fixed_size_list<float32>[2]"),
        ("Versions", "Written"),
        ("Indexes", "text_payload_idx"),
        ("Connect", 'open_table("tenant.acme", namespace_path=["contexts"])'),
    ]:
        follow(page, tab)
        expect(main).to_contain_text(shown)

    follow(page, "Keys")
    for label, text in [("Name", "wonka"), ("Namespace", "contexts"), ("Selector", "tenant=wonka")]:
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Make key").click()
    made = Api(admin.url, page.locator("pre").inner_text())
    assert made.count("contexts") == SIZES["wonka"]
    page.screenshot(path=tmp_path / "keys.png")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Revoke").click()
    expect(main).to_contain_text("None.")
    assert made.send("GET", "/v1/auth/whoami").status == 401


def test_a_tenant_sees_only_its_own_and_its_name_stays_text(page, admin):
    name = contexts.create(admin)
    Memory(admin, name).add(
        {"tenant": HOSTILE, "text": HOSTILE}, {"tenant": "zq-other", "text": "x"}
    )
    sign_in(page, admin.with_key(grant(name, "reader", tenant=HOSTILE), name=HOSTILE))
    follow(page, name)
    expect(page.get_by_role("row")).to_have_count(2)
    follow(page, f"tenant={HOSTILE}")
    expect(page.get_by_role("cell", name=HOSTILE)).to_have_count(2)
    assert "zq-other" not in page.content()
    assert page.locator("body img, body script").count() == 0
    assert page.evaluate("window.hacked") is None


def test_the_reference_lists_the_operations(page, admin):
    page.goto(f"{admin.url}/docs")
    expect(page.get_by_text("Lists the partitions that a selector matches.")).to_be_visible()
