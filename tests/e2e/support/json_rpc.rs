//! JSON-RPC messages, to send and to compare with.

use serde_json::{Value, json};

pub fn request(id: impl Into<Value>, method: &str) -> Value {
    request_with(id, method, json!({}))
}

pub fn request_with(id: impl Into<Value>, method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id.into(), "method": method, "params": params })
}

pub fn notification(method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "method": method, "params": params })
}

pub fn reply(id: impl Into<Value>, result: impl Into<Value>) -> Value {
    json!({ "jsonrpc": "2.0", "id": id.into(), "result": result.into() })
}

/// Checks an error that the sidecar made.
#[track_caller]
pub fn assert_failure(answer: &Value, id: impl Into<Value>, reason: &str, outcome: &str) {
    let (error, data) = (&answer["error"], &answer["error"]["data"]);
    assert!(error["code"].is_i64() && error["message"].is_string(), "not an error: {answer}");
    assert_eq!(
        (&answer["id"], &data["reason"], &data["outcome"]),
        (&id.into(), &json!(reason), &json!(outcome)),
    );
}
