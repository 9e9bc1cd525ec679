//! The repeats of each profile and contender, and the one figure that stands for them.

use serde::Serialize;

use crate::profile::Profile;
use crate::rig::contender::Contender;
use crate::rig::figures::{Figure, Figures, Samples, median};
use crate::rig::target::{Target, Verdict};
use crate::rig::trial::Outcome;

pub struct Results {
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub profile: String,
    #[serde(skip)]
    pub section: String,
    pub contender: Contender,
    /// Faults are totals, lateness is the worst, and all else is the median of the repeats.
    pub figures: Figures,
    repeats: Vec<Figures>,
    /// Why a repeat gave no figures.
    pub failures: Vec<String>,
    /// Of all repeats together.
    #[serde(skip)]
    pub latency: Samples,
}

impl Results {
    pub fn new(profiles: &[Profile]) -> Self {
        let row = |profile: &Profile, contender| Row {
            profile: profile.name.clone(),
            section: profile.section.clone(),
            contender,
            figures: Figures::new(),
            repeats: Vec::new(),
            failures: Vec::new(),
            latency: Samples::default(),
        };
        let rows = profiles.iter().flat_map(|profile| {
            profile.contenders.iter().map(move |&contender| row(profile, contender))
        });
        Self { rows: rows.collect() }
    }

    pub fn record(
        &mut self,
        profile: &str,
        contender: Contender,
        outcome: anyhow::Result<Outcome>,
    ) {
        let row = self.rows.iter_mut().find(|row| row.is(profile, contender));
        let row = row.expect("every trial has a row");
        match outcome {
            Ok(outcome) => row.add(outcome),
            Err(error) => row.failures.push(format!("{error:#}")),
        }
    }

    /// The verdicts on `judged`.
    pub fn judge(&self, profiles: &[Profile], judged: Contender) -> Vec<Verdict> {
        let look_up = |profile: &str, contender, figure| self.figure(profile, contender, figure);
        let mut verdicts = Vec::new();
        for Profile { name, targets, .. } in profiles {
            let judge = |target: &Target<_>| target.judge(name, judged, look_up);
            verdicts.extend(targets.iter().filter_map(judge));
        }
        let rows = self.rows.iter().filter(|row| row.contender == judged);
        verdicts.extend(rows.map(Row::faults).reduce(|a, b| a + b).map(|value| Verdict {
            case: "all".into(),
            target: "no faults".into(),
            value,
            ratio: None,
            met: value == 0.0,
        }));
        verdicts
    }

    pub fn figure(&self, profile: &str, contender: Contender, figure: Figure) -> Option<f64> {
        self.rows.iter().find(|row| row.is(profile, contender))?.figures.get(&figure).copied()
    }
}

impl Row {
    fn faults(&self) -> f64 {
        let counted = Figure::FAULTS.iter().filter_map(|fault| self.figures.get(fault));
        counted.sum::<f64>() + self.failures.len() as f64
    }

    fn is(&self, profile: &str, contender: Contender) -> bool {
        self.profile == profile && self.contender == contender
    }

    fn add(&mut self, outcome: Outcome) {
        self.latency.0.extend(outcome.latency.0);
        self.repeats.push(outcome.figures.clone());
        for figure in outcome.figures.into_keys() {
            let values = self.repeats.iter().filter_map(|repeat| repeat.get(&figure).copied());
            let value = if Figure::FAULTS.contains(&figure) {
                Some(values.sum())
            } else if Figure::LATENESS.contains(&figure) {
                values.reduce(f64::max)
            } else {
                median(values)
            };
            self.figures.extend(value.map(|value| (figure, value)));
        }
    }
}
