//! The link alone, under scripted sessions.

mod chaos;
mod latency;
mod limits;
mod load;
mod outages;
mod table;
