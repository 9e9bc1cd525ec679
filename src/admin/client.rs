//! Calls a running sidecar's admin port, for containers that have no shell and no curl.

use std::{error::Error, time::Duration};

use http::{Method, Request, header, request::Builder};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;

use crate::{
    config,
    net::{self, Stream, tcp},
};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the line that the sidecar answered with. Any status but success is an error.
pub async fn call(admin: &config::Admin, method: Method, path: &str) -> Result<String, String> {
    let answer = tokio::time::timeout(TIMEOUT, exchange(admin, method, path)).await;
    answer
        .unwrap_or_else(|_| Err("no answer".into()))
        .map_err(|cause| format!("{}{path}: {cause}", admin.listen))
}

async fn exchange(
    admin: &config::Admin,
    method: Method,
    path: &str,
) -> Result<String, Box<dyn Error + Send + Sync>> {
    let host = match admin.listen.host.as_str() {
        "0.0.0.0" | "::" => "127.0.0.1",
        host => host,
    };
    let socket = tcp::connect((host, admin.listen.port)).await?;
    let mut request = Request::builder().method(method).uri(path);
    if let Some(token) = &admin.token {
        request = request.header(header::AUTHORIZATION, format!("Bearer {}", token.expose()));
    }
    send(Box::new(socket), request).await
}

/// Returns the body of a success, and makes an error of any other.
pub(super) async fn send(
    stream: Stream,
    request: Builder,
) -> Result<String, Box<dyn Error + Send + Sync>> {
    let (mut sender, connection) = net::http::client().handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = request.header(header::HOST, "localhost").body(String::new())?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let line = String::from_utf8_lossy(&body.collect().await?.to_bytes()).trim().to_owned();
    if head.status.is_success() { Ok(line) } else { Err(line.into()) }
}
