use serde_json::Value;

use crate::*;

#[test]
fn chat_shows_an_image_and_gives_the_golden_reply() {
    let (model, image) = (golden("flash-next-fp4-local"), golden("images/image.png"));
    let expected: Value =
        serde_json::from_slice(&std::fs::read(format!("{model}/expected_image.json")).unwrap()).unwrap();
    let [system, prompt] =
        ["/messages/0/content", "/messages/1/content/1/text"].map(|at| expected.pointer(at).unwrap());
    let messages = ["--system", system.as_str().unwrap(), "--prompt", prompt.as_str().unwrap()];
    let args = [&["chat", "--model", &model, "--temperature", "0", "--image", &image], &messages[..]].concat();
    assert_eq!(succeed(SINTER, &args).out.trim(), expected["greedy_text"]);
    fail(SINTER, &[&args[..], &["--image", &format!("{model}/config.json")]].concat(), "config.json: it is not a PNG");
    fail(SINTER, &[&args[..], &["--image-min-tokens", "9", "--image-max-tokens", "8"]].concat(), "--image-min-tokens");
    // The image has 6 tokens of the prompt's 57, unless it is resized.
    for (flag, tokens, prompt_tokens) in [("--image-max-tokens", "2", 52), ("--image-min-tokens", "12", 66)] {
        let log = succeed(SINTER, &[&args[..], &[flag, tokens, "--max-tokens", "1"]].concat()).log;
        assert!(log.contains(&format!("[{prompt_tokens} prompt tokens")), "{log}");
    }
}
