//! Every metric, with its type, its labels and its description. `docs/operations.md` lists the same.
//!
//! Each call looks its series up, so a hot path keeps the handle. No label may hold a client's text.

use metrics::SharedString;
pub use metrics::{Counter, Gauge, Histogram};

/// Declares a function for each metric, which takes the values of its labels, and [`describe`].
macro_rules! declare {
    ($($kind:ident $function:ident($($label:ident),*) = $name:literal, $help:literal;)*) => {
        $(
            #[doc = $help]
            pub fn $function($($label: impl Into<SharedString>),*) -> $kind {
                let labels = vec![$(metrics::Label::new(stringify!($label), $label)),*];
                declare!(@handle $kind, $name, labels)
            }
        )*

        /// Gives the descriptions to the recorder, once that is installed.
        pub fn describe() {
            $(declare!(@describe $kind, $name, $help);)*
        }
    };
    (@handle Counter, $($rest:tt)*) => { metrics::counter!($($rest)*) };
    (@handle Gauge, $($rest:tt)*) => { metrics::gauge!($($rest)*) };
    (@handle Histogram, $($rest:tt)*) => { metrics::histogram!($($rest)*) };
    (@describe Counter, $($rest:tt)*) => { metrics::describe_counter!($($rest)*) };
    (@describe Gauge, $($rest:tt)*) => { metrics::describe_gauge!($($rest)*) };
    (@describe Histogram, $($rest:tt)*) => { metrics::describe_histogram!($($rest)*) };
}

declare! {
    Counter requests(route, outcome) = "tideover_requests_total",
        "Requests answered, by route and outcome";
    Histogram request_seconds(route) = "tideover_request_seconds",
        "Time from a request to its answer, by route";
    Counter duplicates(route) = "tideover_duplicates_stopped_total",
        "Duplicates that did not reach the server, by route";
    Counter unprotected(reason) = "tideover_unprotected_total",
        "Traffic that a rule could not protect, by reason";
    Counter retries(kind) = "tideover_retries_total", "Retries towards the server, by kind";
    Counter dropped_messages(route) = "tideover_dropped_messages_total",
        "Messages dropped by a rate limit, by route";
    Counter refused_connections(reason) = "tideover_refused_connections_total",
        "New connections turned away, by reason";
    Gauge sessions() = "tideover_sessions", "Sessions, held ones included";
    Gauge sessions_held() = "tideover_sessions_held", "Sessions kept through a drop";
    Counter sessions_ended(reason) = "tideover_sessions_ended_total", "Sessions ended, by reason";
    Counter resumes() = "tideover_resumes_total", "Sessions that came back from a drop";
    Gauge buffered_bytes() = "tideover_buffered_bytes", "Bytes queued in sessions";
    Gauge link_connections(carrier) = "tideover_link_connections", "Link connections, by carrier";
    Histogram link_rtt_seconds() = "tideover_link_rtt_seconds", "Round trips on links";
    Counter link_packets() = "tideover_link_packets_total", "Packets sent on links";
    Counter link_lost_packets() = "tideover_link_lost_packets_total",
        "Packets sent on links and lost";
    Counter link_copies() = "tideover_link_copies_total", "Copies and parity packets sent to hide loss";
    Counter link_resends() = "tideover_link_resends_total", "Fragments sent again after a loss";
    Histogram store_seconds() = "tideover_store_seconds", "Time of one store operation";
    Counter store_errors(cause) = "tideover_store_errors_total",
        "Store operations that failed, by cause";
    Counter dead_letters() = "tideover_dead_letters_total",
        "Requests that ended unknown, and messages given up on";
    Counter dead_letters_lost(outlet) = "tideover_dead_letters_lost_total",
        "Dead letters that never reached the file or the webhook";
    Counter passed_connections() = "tideover_passed_connections_total",
        "Connections passed to the replica with their session";
    Counter log_dropped(cause) = "tideover_log_dropped_total",
        "Log lines that were dropped, by cause";
    Gauge memory_bytes() = "tideover_memory_bytes", "Bytes counted against `memory`";
    Gauge store_up() = "tideover_store_up", "0 from a failure of the store until writes work again";
    Counter observed(route, outcome) = "tideover_observed_total",
        "What the rules would have done, in observe mode";
    Gauge draining() = "tideover_draining",
        "1 once the process has begun to drain.";
    Counter failed_upgrades() = "tideover_failed_upgrades_total",
        "Upgrades whose new process did not take over.";
    Gauge config_valid() = "tideover_config_valid",
        "0 while the changed file is rejected and the old one runs";
}
