//! Times, sizes, counts and rates, as people type them. A unit that could mean two things is refused.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;

use crate::policy::{Backoff, Rate};

/// This limit keeps every deadline far from the end of the clock's range.
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// A number may be quoted, as it is when it comes from the environment.
#[derive(Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(untagged, expecting = "expected a string or a number")]
#[cfg_attr(feature = "server", schemars(inline))]
pub(super) enum Quantity {
    Text(String),
    Number(f64),
}

impl Quantity {
    fn text(self) -> String {
        match self {
            Self::Text(text) => text.trim().to_owned(),
            Self::Number(number) => number.to_string(),
        }
    }
}

/// A length of time, such as "250ms", "2s" or "1h 30min".
#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "Quantity")]
pub(super) struct Time(pub Duration);

impl TryFrom<Quantity> for Time {
    type Error = String;

    fn try_from(quantity: Quantity) -> Result<Self, String> {
        duration(&quantity.text()).map(Self)
    }
}

/// A length of time above zero, such as "250ms" or "2s".
#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "Quantity")]
pub(super) struct Period(pub Duration);

impl TryFrom<Quantity> for Period {
    type Error = String;

    fn try_from(quantity: Quantity) -> Result<Self, String> {
        period(&quantity.text()).map(Self)
    }
}

/// A length of time, such as "2s", or "never".
#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "Quantity")]
pub(super) struct Timeout(pub Option<Duration>);

impl TryFrom<Quantity> for Timeout {
    type Error = String;

    fn try_from(quantity: Quantity) -> Result<Self, String> {
        let text = quantity.text();
        if text.eq_ignore_ascii_case("never") {
            return Ok(Self(None));
        }
        let time = period(&text).map_err(|cause| format!("{cause}; \"never\" turns it off"))?;
        Ok(Self(Some(time)))
    }
}

/// A number of bytes, such as "64KiB" or "4MB".
#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "Quantity")]
pub(super) struct Size(pub usize);

impl TryFrom<Quantity> for Size {
    type Error = String;

    fn try_from(quantity: Quantity) -> Result<Self, String> {
        let text = quantity.text();
        let size: ByteSize = text
            .parse()
            .map_err(|_| format!("`{text}` is not a size, such as \"64KiB\" or \"4MB\""))?;
        if text.ends_with(['k', 'K', 'm', 'M', 'g', 'G']) {
            return Err(format!(
                "`{text}` could count in 1000s or 1024s: write \"{text}B\" or \"{text}iB\""
            ));
        }
        // A size may take only half the range, so that two limits can be added.
        match isize::try_from(size.as_u64()) {
            Ok(0) => Err("the size must be above zero".into()),
            Ok(bytes) => Ok(Self(bytes.unsigned_abs())),
            Err(_) => Err(format!("`{text}` is too large")),
        }
    }
}

/// A whole number above zero.
#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "Quantity")]
pub(super) struct Count(pub u32);

impl Count {
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

impl TryFrom<Quantity> for Count {
    type Error = String;

    fn try_from(quantity: Quantity) -> Result<Self, String> {
        count(&quantity.text()).map(Self)
    }
}

/// So many in a length of time, such as "5/s", "100/min" or "1/10s".
#[derive(Clone, Copy, Debug, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "Quantity")]
pub(super) struct Frequency(#[cfg_attr(feature = "server", schemars(with = "String"))] pub Rate);

impl TryFrom<Quantity> for Frequency {
    type Error = String;

    fn try_from(quantity: Quantity) -> Result<Self, String> {
        let text = quantity.text();
        let no_rate = || {
            format!(
                "`{text}` is not a rate: a whole number in a time, such as \"5/s\" or \"1/10s\""
            )
        };
        let (number, per) = text.split_once('/').ok_or_else(no_rate)?;
        let count = count(number.trim()).map_err(|_| no_rate())?;
        let per = per.trim();
        let one = if per.starts_with(char::is_alphabetic) { "1" } else { "" };
        Ok(Self(Rate { count, period: period(&format!("{one}{per}"))? }))
    }
}

fn count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| format!("`{text}` is not a whole number from 1 to {}", u32::MAX))
}

fn period(text: &str) -> Result<Duration, String> {
    let time = duration(text)?;
    if time.is_zero() { Err("the time must be above zero".into()) } else { Ok(time) }
}

fn duration(text: &str) -> Result<Duration, String> {
    if text.parse::<f64>().is_ok_and(|number| number > 0.0) {
        return Err(format!("`{text}` has no unit: write \"{text}s\" or \"{text}ms\""));
    }
    if text.split(|letter: char| !letter.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!("the M in `{text}` could be minutes or months: write \"min\""));
    }
    match humantime::parse_duration(&text.to_lowercase()) {
        Ok(time) if time <= MAX_DURATION => Ok(time),
        Ok(_) => Err(format!("`{text}` is longer than a year")),
        Err(_) => Err(format!("`{text}` is not a time, such as \"250ms\", \"1.5s\" or \"10min\"")),
    }
}

/// Builds a backoff from the keys `first` and `cap` of a table.
pub(super) fn backoff(
    first: Option<Period>,
    cap: Option<Period>,
    default: Backoff,
) -> Result<Backoff, &'static str> {
    let first = first.map(|time| time.0);
    let cap = cap.map_or(default.cap.max(first.unwrap_or_default()), |time| time.0);
    if first > Some(cap) {
        return Err("`first` is longer than `cap`");
    }
    Ok(Backoff { first: first.unwrap_or(default.first), cap })
}
