"""Chats on the page at / in headless Chromium. It needs selenium, and Debian's chromium and chromium-driver."""

import json
import shutil
from pathlib import Path
from tempfile import gettempdir

from selenium.webdriver import Chrome, ChromeOptions, ChromeService, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from server import PATIENCE_SECONDS, Server
from tiny_models import REPOSITORY, parse_arguments, serve_tiny

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Random weights write no markup, so the page's own request is made to ask for some.
ASK_FOR = """
const [schema, plain] = [{const: arguments[0]}, window.fetch];
const demand = (body) => JSON.stringify({...JSON.parse(body), response_format: {type: "json_schema", schema}});
window.fetch = (path, options) => plain(path, options.body ? {...options, body: demand(options.body)} : options);
"""


def check_page(browser: Chrome, server: Server) -> None:
    def text_of(selector: str) -> list[str]:
        return [element.text for element in browser.find_elements(By.CSS_SELECTOR, selector)]

    wait = WebDriverWait(browser, PATIENCE_SECONDS, poll_frequency=0.1)
    browser.get(server.url)
    wait.until(lambda _: text_of("#context") == ["2,048"])
    browser.execute_script(ASK_FOR, MARKUP)
    box = browser.find_element(By.ID, "text")
    box.send_keys(f"Repeat this as it is: {MARKUP}", Keys.ENTER)
    wait.until(lambda _: "tokens in" in "".join(text_of("small")) and text_of("#send") == ["Send"])
    box.send_keys("Once more.", Keys.ENTER)
    wait.until(lambda _: len([note for note in text_of("small") if note]) == 2 and text_of("#hits") != ["0%"])

    assert [json.loads(answer) for answer in text_of("article > div")] == [MARKUP] * 2, text_of("article")
    assert browser.title == "Sinter" and not text_of("main img, main b"), "text became markup"
    assert text_of("article details > div") == ["", ""], "the reasoning is not folded away"
    assert "(0 cached)" not in text_of("small")[1]
    browser.find_element(By.CSS_SELECTOR, "article summary").click()
    assert text_of("article details > div")[0], "the reasoning does not unfold"
    browser.find_element(By.CSS_SELECTOR, "#memory summary").click()
    assert "weights" in text_of("#memory")[0], text_of("#memory")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(url.startswith(server.url) for url in loaded), loaded


def check_image(browser: Chrome, server: Server) -> None:
    wait = WebDriverWait(browser, PATIENCE_SECONDS, poll_frequency=0.1)
    browser.find_element(By.ID, "clear").click()
    assert browser.find_element(By.ID, "attach").is_displayed()
    browser.find_element(By.ID, "files").send_keys(str(REPOSITORY / "tests/golden/images/image.png"))
    wait.until(lambda _: browser.find_elements(By.CSS_SELECTOR, "#attached img"))
    browser.find_element(By.ID, "text").send_keys("What is this?", Keys.ENTER)
    note = wait.until(lambda _: browser.find_element(By.TAG_NAME, "small").text)
    assert browser.find_element(By.CSS_SELECTOR, "article.user img").get_property("naturalWidth") == 96
    plain = server.post("/tokenize", {"messages": [{"role": "user", "content": "What is this?"}]})["count"]
    # Six tokens, between the two that open and close an image.
    assert note.startswith(f"{plain + 8} tokens in"), note


def main() -> None:
    arguments = parse_arguments(__doc__)
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        raise SystemExit("install chromium and chromium-driver")
    options = ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS:
        options.add_argument(flag)
    flags = ["--max-context", "2048", "--thinking-budget", "60"]
    with serve_tiny(arguments, "qwen3.6-bf16", flags) as server, Chrome(options, ChromeService(driver)) as browser:
        try:
            check_page(browser, server)
            check_image(browser, server)
        finally:
            for width in (1000, 400):
                browser.set_window_size(width, 900)
                path = Path(gettempdir()) / f"sinter-page-{width}.png"
                browser.save_screenshot(str(path))
                print(f"screenshot: {path}")
    print("passed")


if __name__ == "__main__":
    main()
