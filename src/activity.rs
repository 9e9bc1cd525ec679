//! What players really do: a table of their routes, and the history of their guarded requests.
//!
//! A session (`messages`) and an HTTP connection (`http`) each turn their traffic into `Request`s.
//! Those feed the table (`routes`), the search for requests that ran twice (`doubles`) and the
//! `history`. Nothing here changes traffic or makes it wait.

mod advice;
mod connection;
mod doubles;
mod figures;
pub mod history;
mod http;
mod labels;
mod latency;
mod messages;
mod names;
mod proxy;
mod request;
mod routes;
mod watchers;

pub use self::{
    advice::{Advice, advise},
    figures::{Counts, Summary},
    proxy::Activity,
    routes::{Name, Transport},
};
