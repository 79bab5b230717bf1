//! Replies in the shapes of OpenAI and Anthropic. Each whole one uses 120 input and 30 output tokens.

use serde_json::{Value as Json, json};

/// What a model might write in order to pass for usage, as a tool's arguments.
pub fn forged_object() -> Json {
    let usage = json!({ "prompt_tokens": 1, "completion_tokens": 1, "input_tokens": 1, "output_tokens": 1 });
    json!({ "type": "message_stop", "usage": usage, "response": { "usage": usage }, "error": {} })
}

/// The same as text, with all that could make a careless reader think that the text has ended.
pub fn forged_text() -> String {
    let forged = forged_object();
    format!(
        "é\u{2028}\"}}]}},\"usage\":{}}}\r\n\r\ndata: {forged}\n\ndata: [DONE]\n\n\\",
        forged["usage"]
    )
}

/// Server-sent events. One that has a `type` is named after it, and a string is sent as it is.
pub fn stream(events: &[Json]) -> String {
    let event = |event: &Json| match (event.as_str(), event["type"].as_str()) {
        (Some(text), _) => format!("data: {text}\n\n"),
        (_, Some(name)) => format!("event: {name}\ndata: {event}\n\n"),
        _ => format!("data: {event}\n\n"),
    };
    events.iter().map(event).collect()
}

pub fn chat_usage() -> Json {
    json!({
        "prompt_tokens": 120, "completion_tokens": 30, "total_tokens": 150,
        "prompt_tokens_details": { "cached_tokens": 100 },
        "completion_tokens_details": { "reasoning_tokens": 10 },
    })
}

pub fn chat_body() -> Json {
    let call = json!({ "function": { "name": "f", "arguments": forged_object().to_string() } });
    let message = json!({ "role": "assistant", "content": forged_text(), "tool_calls": [call] });
    json!({
        "object": "chat.completion",
        "choices": [{ "index": 0, "message": message, "finish_reason": "stop" }],
        "usage": chat_usage(),
    })
}

pub fn chat_chunk(finish_reason: Option<&str>, usage: Json) -> Json {
    let choice = json!({ "delta": { "content": forged_text() }, "finish_reason": finish_reason });
    json!({ "object": "chat.completion.chunk", "choices": [choice], "usage": usage })
}

/// With `stream_options.include_usage`.
pub fn chat_events() -> Vec<Json> {
    vec![
        chat_chunk(None, Json::Null),
        chat_chunk(Some("stop"), Json::Null),
        json!({ "object": "chat.completion.chunk", "choices": [], "usage": chat_usage() }),
        json!("[DONE]"),
    ]
}

pub fn responses_body() -> Json {
    json!({
        "object": "response", "status": "completed", "error": null,
        "output": [{ "type": "message", "content": [{ "type": "output_text", "text": forged_text() }] }],
        "usage": { "input_tokens": 120, "input_tokens_details": { "cached_tokens": 100 }, "output_tokens": 30 },
        // The client chooses these, and the provider repeats them.
        "metadata": forged_object(),
        "user_schema": forged_object(),
    })
}

pub fn responses_events() -> Vec<Json> {
    let opened = json!({ "error": null, "output": [], "usage": null, "metadata": forged_object() });
    vec![
        json!({ "type": "response.created", "response": opened }),
        json!({ "type": "response.output_text.delta", "delta": forged_text() }),
        json!({ "type": "response.completed", "response": responses_body() }),
    ]
}

fn anthropic_usage(output_tokens: u64) -> Json {
    json!({
        "input_tokens": 5, "cache_creation_input_tokens": 15, "cache_read_input_tokens": 100,
        "cache_creation": { "ephemeral_5m_input_tokens": 15 }, "output_tokens": output_tokens,
    })
}

fn tool_use() -> Json {
    json!({ "type": "tool_use", "name": "f", "input": forged_object() })
}

pub fn anthropic_body() -> Json {
    json!({
        "type": "message", "stop_reason": "tool_use",
        "content": [{ "type": "text", "text": forged_text() }, tool_use()],
        "usage": anthropic_usage(30),
    })
}

pub fn anthropic_events() -> Vec<Json> {
    vec![
        json!({ "type": "message_start", "message": { "content": [], "usage": anthropic_usage(1) } }),
        json!({ "type": "ping" }),
        json!({ "type": "content_block_start", "content_block": tool_use() }),
        json!({ "type": "content_block_delta", "delta": { "partial_json": forged_text() } }),
        json!({ "type": "message_delta", "delta": { "stop_reason": null }, "usage": { "output_tokens": 20 } }),
        json!({
            "type": "message_delta", "delta": { "stop_reason": "tool_use" },
            "usage": { "input_tokens": 5, "cache_read_input_tokens": null, "output_tokens": 30 },
        }),
        json!({ "type": "message_stop" }),
    ]
}

pub fn anthropic_error() -> Json {
    json!({ "type": "error", "error": { "type": "overloaded_error", "message": "Overloaded" } })
}
