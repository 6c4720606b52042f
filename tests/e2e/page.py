"""Uses the page at / in headless Chromium. It needs selenium, and Debian's chromium and chromium-driver."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from selenium.common.exceptions import StaleElementReferenceException, TimeoutException
from selenium.webdriver import ActionChains, Chrome, ChromeOptions, ChromeService, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from server import Json
from tiny_models import REPOSITORY, parse_arguments, serve_tiny

PATIENCE_SECONDS = 60
KEY = "hush"
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1100,800",
    # Headless Chromium has no mouse unless it is told so.
    "--blink-settings=primaryPointerType=4,availablePointerTypes=4,primaryHoverType=2,availableHoverTypes=2",
]
CODE = f"if a < b:\n    print('{'wide ' * 30}')"
MARKDOWN = f"## Plan\n\n1. **One** `x`\n2. Two\n\n```python\n{CODE}\n```\n\n| a | b |\n|---|--:|\n| 1 | {'2' * 70} |"
MARKUP = '<img src=x onerror="window.hit=1"><script>window.hit=1</script>'
HOSTILE = f"""A {MARKUP}

<iframe src=/health></iframe>

![pixel](ORIGIN/pixel.png) [run](javascript:window.hit=1) [here](/metrics)

```"><b>
</code></pre><b>
```"""
# Notes the page's requests. Random weights write no Markdown, so `extra` adds a constraint that dictates the reply.
# The CPU offloads no experts, so `experts` stands in for their two counters.
WATCH = """
Object.assign(window, {requests: [], extra: {}, experts: null, polls: 0, violations: []});
addEventListener("securitypolicyviolation", (event) => violations.push(event.violatedDirective));
const plain = fetch;
window.fetch = async (path, options) => {
  if (path === "metrics" && experts) {
    const line = (kind) => `sinter:expert_cache_${kind}_total{} ${polls * experts[kind]}\\n`;
    const text = await (await plain(path, options)).text();
    polls++;
    return new Response(line("hits") + line("misses") + text);
  }
  if (path !== "v1/chat/completions") return plain(path, options);
  requests.push(JSON.parse(options.body));
  return plain(path, {...options, body: JSON.stringify({...requests.at(-1), ...extra})});
};
"""
ENDLESS = {"ignore_eos": True, "enable_thinking": False}


class Page:
    def __init__(self, browser: Chrome, url: str) -> None:
        self.browser, self.url = browser, url
        self.script = browser.execute_script

    def all(self, selector: str) -> list[WebElement]:
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector: str) -> WebElement:
        return self.all(selector)[-1]

    def texts(self, selector: str) -> list[str]:
        """Of the elements that are on show."""
        shown = "[...document.querySelectorAll(arguments[0])].filter((found) => found.checkVisibility())"
        return self.script(f"return {shown}.map((found) => found.innerText.trim())", selector)

    def wait(self, condition: Callable[[], Any]) -> None:
        wait = WebDriverWait(self.browser, PATIENCE_SECONDS, 0.05, [StaleElementReferenceException])
        wait.until(lambda _: condition())

    def shows(self, selector: str, *texts: str) -> None:
        try:
            self.wait(lambda: self.texts(selector) == list(texts))
        except TimeoutException:
            raise AssertionError(f"{selector} shows {self.texts(selector)}, not {texts}") from None

    def press(self, *keys: str, holding: tuple[str, ...] = ()) -> None:
        """Types wherever the focus is."""
        chain = ActionChains(self.browser)
        for key in holding:
            chain.key_down(key)
        chain.send_keys(*keys)
        for key in holding:
            chain.key_up(key)
        chain.perform()

    def focused(self) -> str:
        return self.browser.switch_to.active_element.accessible_name

    def tab_back_to(self, name: str) -> None:
        for _ in range(30):
            self.press(Keys.TAB, holding=(Keys.SHIFT,))
            if self.focused() == name:
                return
        raise AssertionError(f"the keyboard does not reach {name}")

    def dictate(self, reply: str | Json) -> None:
        self.script("extra = arguments[0]", {"guided_choice": [reply]} if isinstance(reply, str) else reply)

    def settle(self) -> None:
        self.wait(lambda: self.all("article") and not self.all("[aria-busy=true]"))

    def ask(self, question: str, reply: str | Json) -> None:
        self.dictate(reply)
        self.press(question, Keys.ENTER)
        self.settle()

    def new_chat(self) -> None:
        self.press("o", holding=(Keys.CONTROL, Keys.SHIFT))
        self.shows("article")

    def saved(self) -> Json:
        """The open conversation, once what is being written to storage is there."""
        return self.script("return import('./page/store.js').then((store) => store.load(location.hash.slice(1)))")

    def reload(self) -> None:
        self.saved()
        self.browser.refresh()
        self.wait(lambda: self.all("#model option"))

    def request(self) -> Json:
        return self.script("return requests.at(-1)")

    def history(self) -> list[str]:
        return [message["content"] for message in self.request()["messages"]]

    def pasted(self) -> str:
        self.one("#text").click()
        self.press("v", holding=(Keys.CONTROL,))
        return self.script("const box = document.activeElement, {value} = box; box.value = ''; return value")

    def picture(self, name: str) -> None:
        self.browser.save_screenshot(str(Path(gettempdir()) / f"sinter-page-{name}.png"))


def check_key(page: Page) -> None:
    page.browser.get(page.url)
    page.wait(lambda: page.focused() == "This server needs its API key.")
    page.press("wrong", Keys.ENTER)
    page.shows("#server-problem", "That is not the server's key.")
    page.press(KEY, Keys.ENTER)
    page.wait(lambda: "32,768 tokens of context" in page.texts("#abilities")[0])
    assert page.focused() == "Message" and not page.texts(".banner")


def check_markdown(page: Page) -> None:
    page.press("Make a plan.")
    page.press(Keys.ENTER, holding=(Keys.SHIFT,))
    page.ask(details := "Be brief. " * 8, MARKDOWN)
    assert page.history() == [f"Make a plan.\n{details}"]
    assert page.texts(".markdown :is(h2, ol strong, li code, pre, th)") == ["Plan", "One", "x", CODE, "a", "b"]
    assert not page.texts("details div"), "the reasoning is not folded away"
    page.tab_back_to("Reasoning")
    page.press(Keys.ENTER)
    assert page.texts("details div")[0]
    page.picture("desktop")
    page.one("[aria-label='Copy code']").click()
    assert page.pasted() == CODE
    # Over plain HTTP, a page from another machine has no such object.
    page.script("delete Navigator.prototype.clipboard")
    page.one("[aria-label='Copy reply']").click()
    assert page.pasted() == MARKDOWN


def check_hostile_text(page: Page) -> None:
    page.ask(MARKUP, HOSTILE.replace("ORIGIN", page.url))
    assert page.request()["messages"][1]["reasoning_content"] and "(0 cached)" not in page.texts("article small")[1]
    assert page.texts(".bubble")[1] == MARKUP and page.texts(".markdown")[1].startswith(f"A {MARKUP}")
    assert not page.all("#log :is(img, script, iframe, b)") and page.script("return window.hit") is None
    links = [(link.text, link.get_attribute("href"), link.get_attribute("rel")) for link in page.all("#log a")]
    assert links == [("[image] pixel", f"{page.url}/pixel.png", "noopener noreferrer")], links
    loaded = page.script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(url.startswith(page.url) and "pixel" not in url for url in loaded), loaded
    assert page.script("return violations") == []
    # Even a fault in the page's own code could not make markup of a text.
    assert page.script("try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; }") == "TypeError"


def check_edit_and_regenerate_by_keyboard(page: Page) -> None:
    page.new_chat()
    page.ask("First", "one")
    page.ask("Second", "two")
    page.dictate("again")
    page.tab_back_to("Regenerate")
    page.press(Keys.ENTER)
    page.shows(".bubble, .markdown, .versions", "First", "one", "Second", "again", "2/2")
    assert page.history() == ["First", "one", "Second"] and page.focused() == "Message"
    page.settle()

    page.tab_back_to("Edit")
    page.tab_back_to("Edit")
    page.press(Keys.ENTER, "dropped", Keys.ESCAPE)
    assert page.focused() == "Edit" and not page.all("#log form")
    page.press(Keys.ENTER)
    page.ask(", edited", "three")
    page.shows(".bubble, .markdown, .versions", "First, edited", "2/2", "three")
    assert page.history() == ["First, edited"]
    page.tab_back_to("Previous version")
    page.press(Keys.ENTER)
    page.shows(".bubble, .markdown", "First", "one", "Second", "again")
    assert page.focused() == "Next version"


def check_settings_and_reload(page: Page) -> None:
    page.tab_back_to("Settings")
    page.press(Keys.ENTER, "Be terse.", Keys.TAB, "0", Keys.TAB, "7", Keys.ENTER)
    assert page.texts("dialog"), "a top-p of 7 was accepted"
    page.press(Keys.BACKSPACE, "0.5")
    Select(page.one("[name=enable_thinking]")).select_by_visible_text("Off")
    page.one("[name=max_tokens]").send_keys("3", Keys.ENTER)
    page.reload()
    page.shows(".bubble, .markdown", "First", "one", "Second", "again")
    page.shows("nav a", "First", "Make a plan.")
    page.ask("Third", {"ignore_eos": True})
    settings = {"temperature": 0, "top_p": 0.5, "max_tokens": 3, "enable_thinking": False}
    assert settings.items() <= page.request().items() and "top_k" not in page.request(), page.request()
    assert page.history() == ["Be terse.", "First", "one", "Second", "again", "Third"]
    assert page.texts("article small")[-1].startswith("Cut off at the token limit")

    page.new_chat()
    page.one("#show-settings").click()
    assert page.one("[name=system]").get_property("value") == "Be terse."
    page.one("[type=reset]").click()
    page.one("dialog .primary").click()
    page.one("#text").click()


def check_errors(page: Page) -> None:
    page.ask("Fails", {"top_p": 9})
    assert "top_p" in page.texts(".error")[0]
    page.script("""window.put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };""")
    page.ask("Works", "yes")
    assert page.history() == ["Works"] and "not keeping conversations" in page.texts("#storage-problem")[0]
    page.script("IDBObjectStore.prototype.put = put")


def check_stop_and_status(page: Page) -> None:
    page.new_chat()
    page.script("experts = {hits: 3, misses: 1}")
    page.dictate(ENDLESS)
    page.press("Go on.", Keys.ENTER)
    page.wait(lambda: any(page.texts(".markdown")))
    page.one("#show-status").click()
    page.shows("#running, #plot-experts b", "1", "75%")
    page.wait(lambda: page.texts("#plot-speed b") not in (["0"], ["–"]))
    page.wait(lambda: page.script("return document.querySelector('#plot-speed .line').getBBox().height") > 0)
    assert page.texts("#plot-prefix .hint")[0].split("%")[0] != "0" and page.texts("#plot-pages b") != ["–"]
    assert "weights" in page.texts("#memory figure")[0]
    page.picture("status")
    page.press(Keys.ESCAPE)
    page.shows("#running", "0")
    page.one("#show-chat").click()
    page.settle()
    assert page.texts("article small") == ["Stopped"]

    # What a reply has said so far outlives a reload.
    page.one("#text").send_keys("More.", Keys.ENTER)
    assert page.history()[1], "the stopped reply is not in the history"
    page.wait(lambda: any(message["text"] for message in page.saved()["messages"][3:]))
    page.reload()
    page.settle()
    assert page.texts("article small") == ["Stopped", "Unfinished"] and page.texts(".markdown")[1]


def check_image(page: Page) -> None:
    page.new_chat()
    page.ask("What is this?", "text")
    plain = int(page.texts("article small")[0].split()[0])
    page.new_chat()
    assert page.one("#attach").is_displayed()
    page.one("#files").send_keys(str(REPOSITORY / "tests/golden/images/image.png"))
    page.wait(lambda: page.all("#attached img"))
    page.ask("What is this?", "image")
    # Six tokens, between the two that open and close an image.
    assert page.texts("article small")[0].startswith(f"{plain + 8} tokens in")
    page.reload()
    assert page.one(".bubble img").get_property("naturalWidth") == 96


def check_other_model_and_other_tab(page: Page) -> None:
    first, titles = page.browser.current_window_handle, page.texts("nav a")
    page.script("open(location.pathname)")
    page.browser.switch_to.window(page.browser.window_handles[-1])
    page.wait(lambda: page.all("#model option"))
    Select(page.one("#model")).select_by_visible_text("flash-next-bf16")
    page.one("#show-settings").click()
    page.one("[name=max_tokens]").send_keys("2", Keys.ENTER)
    page.one("#text").send_keys("Elsewhere", Keys.ENTER)
    page.settle()
    assert page.saved()["messages"][1]["usage"]["completion_tokens"] > 0
    page.browser.close()
    page.browser.switch_to.window(first)
    page.shows("nav a", "Elsewhere", *titles)
    page.wait(lambda: page.one("#abilities").get_property("textContent").endswith("loads with your first message"))
    page.tab_back_to("Delete Elsewhere")
    page.press(Keys.ENTER)
    page.browser.switch_to.alert.accept()
    page.shows("nav a", *titles)


def check_phone(page: Page) -> None:
    emulate = page.browser.execute_cdp_cmd
    emulate("Emulation.setDeviceMetricsOverride", {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True})
    emulate("Emulation.setTouchEmulationEnabled", {"enabled": True})
    emulate("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]})

    def assert_fits() -> None:
        widths = "return [...document.querySelectorAll('html, header, #scroller, #status')].map((e) => e.scrollWidth)"
        assert max(page.script(widths)) <= 360, page.script(widths)

    assert not page.texts("nav")
    page.one("#menu").click()
    page.one("nav a").click()
    page.wait(lambda: len(page.all(".markdown pre")) == 3 and not page.texts("nav"))
    assert_fits()
    page.picture("phone")
    page.one("#text").send_keys("a", Keys.ENTER)
    assert page.one("#text").get_property("value") == "a\n"
    send = page.one("#send").rect
    assert send["width"] >= 40 and send["x"] + send["width"] <= 360 and send["y"] + send["height"] <= 700, send
    page.one("#show-status").click()
    assert_fits()
    page.one("#show-chat").click()


def check_without_the_server(page: Page) -> None:
    page.wait(lambda: "cannot be reached" in "".join(page.texts("#server-problem")))
    page.script("location.hash = document.querySelector('nav a').hash")
    page.shows(".markdown", "image")


def main() -> None:
    arguments = parse_arguments(__doc__)
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        raise SystemExit("install chromium and chromium-driver")
    options = ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in FLAGS:
        options.add_argument(flag)
    other = str(REPOSITORY / "tests/golden/flash-next-bf16")
    flags = ["--model", other, "--max-context", "32768", "--thinking-budget", "20", "--api-key", KEY]
    with Chrome(options, ChromeService(driver)) as browser:
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": WATCH})
        try:
            with serve_tiny(arguments, "qwen3.6-bf16", flags) as server:
                page = Page(browser, server.url)
                check_key(page)
                check_markdown(page)
                check_hostile_text(page)
                check_edit_and_regenerate_by_keyboard(page)
                check_settings_and_reload(page)
                check_errors(page)
                check_stop_and_status(page)
                check_image(page)
                check_other_model_and_other_tab(page)
                check_phone(page)
            check_without_the_server(page)
        finally:
            browser.save_screenshot(str(Path(gettempdir()) / "sinter-page-last.png"))
            print(f"screenshots: {gettempdir()}/sinter-page-*.png")
            faults = [entry for entry in browser.get_log("browser") if "Uncaught" in entry["message"]]
            assert not faults, json.dumps(faults, indent=2)
    print("passed")


if __name__ == "__main__":
    main()
