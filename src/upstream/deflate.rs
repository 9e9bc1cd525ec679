//! Remembers whether the server compresses, for clients that are accepted before it is dialled.

use http::{HeaderMap, header::SEC_WEBSOCKET_EXTENSIONS};
use parking_lot::Mutex;

use crate::{
    compression::Agreement,
    message::{Acceptance, Opening},
};

/// The server's answer to the latest offer of `permessage-deflate`.
#[derive(Default)]
pub struct DeflateSupport(Mutex<Answer>);

#[derive(Clone, Copy, Default)]
enum Answer {
    #[default]
    NeverAsked,
    Declined,
    Agreed(Agreement),
}

impl DeflateSupport {
    pub fn record(&self, opening: &Opening, acceptance: &Acceptance) {
        if is_offer(opening) {
            *self.0.lock() = match Agreement::read(&acceptance.headers) {
                Ok(Some(agreement)) => Answer::Agreed(agreement),
                _ => Answer::Declined,
            };
        }
    }

    /// What the server would probably answer. `None` if only the server can tell.
    pub fn predict(&self, opening: &Opening) -> Option<Acceptance> {
        let mut headers = HeaderMap::new();
        if is_offer(opening) {
            match *self.0.lock() {
                Answer::NeverAsked => return None,
                Answer::Declined => {}
                Answer::Agreed(agreement) => {
                    headers.insert(SEC_WEBSOCKET_EXTENSIONS, agreement.header_value());
                }
            }
        }
        Some(Acceptance { headers, ..Acceptance::default() })
    }
}

fn is_offer(opening: &Opening) -> bool {
    matches!(opening, Opening::WebSocket(upgrade) if Agreement::is_offered(&upgrade.headers))
}
