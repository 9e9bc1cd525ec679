//! What tideover is held to, and whether it got there.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::figures::Figure;
use super::table::{markdown, number};

#[derive(Clone, Deserialize)]
pub struct Target<Contender> {
    figure: Figure,
    #[serde(flatten)]
    bound: Bound,
    times: Option<Contender>,
    on: Option<String>,
    /// Allowed on top of the multiple.
    #[serde(default)]
    plus: f64,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
pub struct Verdict {
    /// The profile or the shape.
    pub case: String,
    pub target: String,
    pub value: f64,
    /// Of the value, less any allowance, to the figure that the target is a multiple of.
    pub ratio: Option<f64>,
    pub met: bool,
}

impl<Contender: Copy + Display> Target<Contender> {
    /// The case and the contender that it compares with, where `case` is its own.
    pub fn rival<'a>(&'a self, case: &'a str) -> Option<(&'a str, Contender)> {
        Some((self.on.as_deref().unwrap_or(case), self.times?))
    }

    /// There is no verdict if a figure that it needs was not measured.
    pub fn judge(
        &self,
        case: &str,
        ours: Contender,
        look_up: impl Fn(&str, Contender, Figure) -> Option<f64>,
    ) -> Option<Verdict> {
        let value = look_up(case, ours, self.figure)?;
        let ratio = match self.times {
            Some(other) => Some(
                (value - self.plus)
                    / look_up(self.on.as_deref().unwrap_or(case), other, self.figure)?,
            ),
            None => None,
        };
        let (met, sign, bound) = match (self.bound, ratio.unwrap_or(value)) {
            (Bound::AtMost(bound), measured) => (measured <= bound, '≤', bound),
            (Bound::AtLeast(bound), measured) => (measured >= bound, '≥', bound),
        };
        let mut target = format!("{} {sign} {}", self.figure.label(), number(bound));
        target.extend(self.times.map(|other| format!(" × {other}")));
        if self.plus != 0.0 {
            target += &format!(" + {}", number(self.plus));
        }
        target.extend(self.on.as_ref().map(|case| format!(" on {case}")));
        Some(Verdict { case: case.into(), target, value, ratio, met })
    }
}

pub fn table(verdicts: &[Verdict]) -> String {
    if verdicts.is_empty() {
        return String::new();
    }
    let mut table =
        vec![["case", "target", "tideover", "ratio", "verdict"].map(String::from).into()];
    table.extend(verdicts.iter().map(|verdict| {
        vec![
            verdict.case.clone(),
            verdict.target.clone(),
            number(verdict.value),
            verdict.ratio.map(|ratio| format!("{ratio:.3}")).unwrap_or_default(),
            if verdict.met { "met" } else { "MISSED" }.into(),
        ]
    }));
    format!("## Targets\n\n{}", markdown(&table))
}
