//! HTTP/1 for a proxy: what comes in goes out the same, except for hop-by-hop headers.

mod body;
pub mod head;
mod headers;
mod inbound;
mod outbound;
mod service_url;
mod setup;
mod wire;

pub use self::{
    body::{Body, full, holding},
    headers::{detached, has_token, is_plainly_framed, strip_hop_headers, tokens},
    inbound::{Closing, Inbound},
    outbound::{Outbound, SendError},
    service_url::{ServiceClient, ServiceUrl},
    setup::{BUFFER, CONNECTION_MEMORY, client, server},
    wire::{Phase, Wire},
};
