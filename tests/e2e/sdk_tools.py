"""Tool loops, structured output and errors through the official `openai` and `anthropic` clients, on a real model."""

import json
from typing import Any, Literal

import anthropic
import openai
import pydantic

from openai_chat import connect
from server import PATIENCE_SECONDS, Json, Server

QUESTION = "What is the temperature in Paris right now?"
RESULT = '{"city": "Paris", "celsius": 17}'
TOOL: Json = {"name": "get_temperature", "description": "Get the current temperature in a city"}
SCHEMA: Json = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RIDDLE = "Name the capital of France and its continent, as JSON."


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Asia", "Europe"]


def check_openai(server: Server) -> None:
    client = connect(server)
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    settings: Json = {"model": "any", "temperature": 0, "max_tokens": 48}
    offered: Json = settings | {"tools": tools, "messages": messages}
    choice = client.chat.completions.create(**offered).choices[0]
    assert choice.finish_reason == "tool_calls", choice
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (TOOL["name"], {"city": "Paris"}), call
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    with client.chat.completions.stream(**offered) as stream:
        answer = stream.get_final_completion().choices[0]
    assert answer.finish_reason == "stop" and "17" in (answer.message.content or ""), answer
    print(f"openai, tool loop: {call.function.arguments} then {answer.message.content!r}", flush=True)

    riddle: list[Any] = [{"role": "user", "content": RIDDLE}]
    parsed = client.chat.completions.parse(**settings, messages=riddle, response_format=Capital)
    assert parsed.choices[0].message.parsed == Capital(city="Paris", continent="Europe"), parsed

    # Nothing here asks for a temperature, so only the constraint makes this a call.
    flat: Json = TOOL | {"type": "function", "parameters": SCHEMA | {"additionalProperties": False}, "strict": True}
    forced: Json = {"tools": [flat], "tool_choice": {"type": "function", "name": TOOL["name"]}, "temperature": 0}
    with client.responses.stream(model="any", input="Say hello to Rome.", max_output_tokens=48, **forced) as events:
        (item,) = events.get_final_response().output
    assert item.type == "function_call" and list(json.loads(item.arguments)) == ["city"], item

    try:
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "a " * 2000}])
    except openai.BadRequestError as error:
        assert error.code == "context_length_exceeded", error
    else:
        raise AssertionError("a prompt beyond the context was accepted")


def check_anthropic(server: Server) -> None:
    client = anthropic.Anthropic(
        base_url=server.url,
        api_key="unused",
        max_retries=0,
        timeout=PATIENCE_SECONDS,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    prompt: Json = {"model": "any", "tools": [TOOL | {"input_schema": SCHEMA}], "messages": messages}
    settings: Json = {"max_tokens": 48, "extra_body": {"temperature": 0}}
    with client.messages.stream(**prompt, **settings) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert reply.stop_reason == "tool_use" and call.type == "tool_use" and call.input == {"city": "Paris"}, reply
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    answer = client.messages.create(**prompt, **settings)
    assert answer.stop_reason == "end_turn" and "17" in answer.content[0].text, answer
    cached = answer.usage.cache_read_input_tokens
    assert cached > 0 and cached + answer.usage.input_tokens == client.messages.count_tokens(**prompt).input_tokens
    print(f"anthropic, tool loop: {call.input} then {answer.content[0].text!r}", flush=True)

    riddle: list[Any] = [{"role": "user", "content": RIDDLE}]
    parsed = client.messages.parse(model="any", messages=riddle, output_format=Capital, **settings)
    assert parsed.parsed_output == Capital(city="Paris", continent="Europe"), parsed

    try:
        client.messages.create(model="any", max_tokens=1, messages=[{"role": "user", "content": "a " * 2000}])
    except anthropic.BadRequestError as error:
        assert "prompt is too long" in error.message, error
    else:
        raise AssertionError("a prompt beyond the context was accepted")
