//! What tideover paired is held to, and whether it got there.

use serde::{Deserialize, Serialize};

use crate::profile::Profile;
use crate::results::Results;
use crate::rig::contender::Contender;
use crate::rig::figures::Figure;
use crate::rig::table::number;

#[derive(Clone, Deserialize)]
pub struct Target {
    figure: Figure,
    #[serde(flatten)]
    bound: Bound,
    times: Option<Contender>,
    on: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
pub struct Verdict {
    pub profile: String,
    pub target: String,
    pub value: f64,
    /// To the figure that the target is a multiple of.
    pub ratio: Option<f64>,
    pub met: bool,
}

/// Judges every target whose figures were measured.
pub fn judge(profiles: &[Profile], results: &Results) -> Vec<Verdict> {
    let verdicts = |profile: &Profile| -> Vec<_> {
        profile.targets.iter().filter_map(|target| target.judge(&profile.name, results)).collect()
    };
    let faults = results.rows.iter().filter(|row| row.contender == Contender::Paired);
    let faults = faults.map(|row| row.faults() + row.failures.len() as f64).reduce(|a, b| a + b);
    let faultless = faults.map(|value| Verdict {
        profile: "all".into(),
        target: "nothing lost, doubled, unanswered, disordered or dropped".into(),
        value,
        ratio: None,
        met: value == 0.0,
    });
    profiles.iter().flat_map(verdicts).chain(faultless).collect()
}

impl Target {
    fn judge(&self, profile: &str, results: &Results) -> Option<Verdict> {
        let value = results.figure(profile, Contender::Paired, self.figure)?;
        let ratio = match self.times {
            Some(other) => {
                let profile = self.on.as_deref().unwrap_or(profile);
                Some(value / results.figure(profile, other, self.figure)?)
            }
            None => None,
        };
        let (met, sign, bound) = match (self.bound, ratio.unwrap_or(value)) {
            (Bound::AtMost(bound), measured) => (measured <= bound, '≤', bound),
            (Bound::AtLeast(bound), measured) => (measured >= bound, '≥', bound),
        };
        let mut target = format!("{} {sign} {}", self.figure.label(), number(bound));
        target.extend(self.times.map(|other| format!(" × {other}")));
        target.extend(self.on.as_ref().map(|profile| format!(" on {profile}")));
        Some(Verdict { profile: profile.into(), target, value, ratio, met })
    }
}
