//! The files of the status page.

use super::response::{Response, content};

pub fn file(path: &str) -> Option<Response> {
    let script = match path {
        "/" => return Some(content("text/html; charset=utf-8", include_str!("status/index.html"))),
        "/chart.js" => include_str!("status/chart.js"),
        "/health.js" => include_str!("status/health.js"),
        "/main.js" => include_str!("status/main.js"),
        "/page.js" => include_str!("status/page.js"),
        "/routes.js" => include_str!("status/routes.js"),
        "/support.js" => include_str!("status/support.js"),
        _ => return None,
    };
    Some(content("text/javascript; charset=utf-8", script))
}
