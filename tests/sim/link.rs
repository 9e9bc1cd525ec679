//! The link alone, under scripted sessions.

mod chaos;
mod drawn;
mod fallback;
mod latency;
mod limits;
mod load;
mod outages;
mod table;
