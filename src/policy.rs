//! Small pure rules: which route applies, when to try again, and how much is too much.

mod backoff;
mod deadline;
mod rate;
mod retry_budget;
mod routes;

pub use backoff::Backoff;
pub use deadline::earliest;
pub use rate::{Bucket, Rate};
pub use retry_budget::RetryBudget;
pub use routes::RouteTable;
