//! The options that hyper runs with.

use hyper::{client, server};
use hyper_util::rt::TokioTimer;

/// hyper's default of 100 would refuse messages that the game's own ends accept. Each parse fills
/// 32 bytes for each, and at 256 those would share, and make resident, the pages of its buffers.
const MAX_HEADERS: usize = 200;
/// A connection holds this much with hyper's buffers at their first size.
pub const CONNECTION_MEMORY: usize = 20 * 1024;
/// hyper buffers this much in each direction at most. It also bounds a response's head.
pub const BUFFER: usize = 64 * 1024;

pub fn server() -> server::conn::http1::Builder {
    let mut builder = server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .max_headers(MAX_HEADERS);
    builder
}

pub fn client() -> client::conn::http1::Builder {
    let mut builder = client::conn::http1::Builder::new();
    builder
        .preserve_header_case(true)
        .title_case_headers(true)
        .max_headers(MAX_HEADERS)
        .max_buf_size(BUFFER)
        // Bodies are then queued, and not copied into a buffer that would stay large.
        .writev(true)
        // A proxy repairs these two (RFC 9112, sections 5.1 and 5.2).
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true);
    builder
}
