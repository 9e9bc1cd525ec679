//! A web page reads the sidecar's own errors if, and only if, the server allows its origin.

use std::sync::Arc;

use hyper::{HeaderMap, Method};
use tokio::task::JoinSet;

use crate::support::{http::*, *};

every_mode!(errors_are_readable_for_the_allowed_origin_alone, a_preflight_passes_as_it_did);

const PAGE: &str = "https://play.test";
const ALLOW: &str = "access-control-allow-origin";
const RULES: &str = "retry.tries = 1
    route = [{ match = 'POST /buy', rate = '1/h' }, { match = 'POST /slow', timeout = '100ms' }]";

/// Serves until it is dropped. It allows `PAGE` to post with a token, and never answers `/slow`.
async fn serve(server: Arc<Server>) {
    let mut connections = JoinSet::new();
    loop {
        let mut connection = Connection::serve(server.accept_whenever().await);
        connections.spawn(async move {
            let Some(mut exchange) = connection.next().await else { return };
            if exchange.request.uri() == "/slow" && exchange.request.method() == Method::POST {
                return exchange.abandoned().await;
            }
            let mut answer = response(200, body(""));
            let headers = answer.headers_mut();
            headers.insert("connection", "close".parse().unwrap());
            if exchange.request.headers()["origin"] == PAGE {
                headers.insert(ALLOW, PAGE.parse().unwrap());
                headers.insert("access-control-allow-credentials", "true".parse().unwrap());
                headers.insert("access-control-allow-headers", "X-Token".parse().unwrap());
            }
            exchange.respond(answer);
            connection.next().await;
        });
    }
}

async fn start(mode: Mode) -> (Rig, Arc<Server>, tokio::task::JoinHandle<()>) {
    let server = Arc::new(Server::start());
    let setup = Setup { rules: RULES, server: Some(server.address()), ..Setup::HTTP };
    (Rig::with(mode, setup).await, server.clone(), tokio::spawn(serve(server)))
}

/// With `asked`, the request is a preflight that asks about that header.
async fn call(rig: &Rig, origin: &str, path: &str, asked: Option<&str>) -> (u16, HeaderMap) {
    let mut request = post(path, body(""));
    request.headers_mut().insert("origin", origin.parse().unwrap());
    if let Some(name) = asked {
        *request.method_mut() = Method::OPTIONS;
        request.headers_mut().insert("access-control-request-method", "POST".parse().unwrap());
        request.headers_mut().insert("access-control-request-headers", name.parse().unwrap());
    }
    let response = Client::connect(rig.address()).await.send(request).await;
    (response.status().as_u16(), response.headers().clone())
}

async fn errors_are_readable_for_the_allowed_origin_alone(mode: Mode) {
    let (rig, _server, _task) = start(mode).await;
    // The server has said nothing about this origin yet, so the sidecar has to ask.
    let (status, headers) = call(&rig, PAGE, "/slow", None).await;
    assert_eq!((status, headers[ALLOW].to_str().unwrap()), (504, PAGE));

    assert_eq!(call(&rig, PAGE, "/buy", None).await.0, 200);
    let (status, headers) = call(&rig, PAGE, "/buy", None).await;
    assert_eq!((status, headers[ALLOW].to_str().unwrap()), (429, PAGE));
    assert_eq!(headers["access-control-allow-credentials"], "true");
    assert_eq!(headers["access-control-expose-headers"], "Retry-After");

    for (path, expected) in [("/buy", 429), ("/slow", 504)] {
        let (status, headers) = call(&rig, "https://other.test", path, None).await;
        assert_eq!((status, headers.get(ALLOW)), (expected, None));
    }
}

async fn a_preflight_passes_as_it_did(mode: Mode) {
    let (rig, server, task) = start(mode).await;
    for asked in ["x-token", "x-admin"] {
        assert_eq!(call(&rig, PAGE, "/save", Some(asked)).await.0, 200);
    }
    task.abort();
    assert!(task.await.is_err());
    let mut server = Arc::into_inner(server).unwrap();
    server.go_down();

    let (status, headers) = call(&rig, PAGE, "/save", Some("x-token")).await;
    assert_eq!((status, headers[ALLOW].to_str().unwrap()), (204, PAGE));
    assert_eq!(headers["access-control-allow-headers"], "x-token");
    let (status, headers) = call(&rig, PAGE, "/save", None).await;
    assert_eq!((status, headers[ALLOW].to_str().unwrap()), (503, PAGE));

    for (origin, path, asked) in
        [(PAGE, "/save", "x-admin"), (PAGE, "/wipe", "x-token"), ("null", "/save", "x-token")]
    {
        let (status, headers) = call(&rig, origin, path, Some(asked)).await;
        assert_eq!((status, headers.get(ALLOW)), (503, None));
    }
}
