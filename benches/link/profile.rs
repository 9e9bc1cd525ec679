//! The profiles of profiles.toml or browser.toml, narrowed and altered as the command line asks.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Deserialize;

use crate::Options;
use crate::rig::contender::Contender;
use crate::rig::scenario::Scenario;
use crate::rig::target::Target;
use crate::rig::trace::Trace;

/// The profile that is played once for each trace.
const TRACE: &str = "trace";
/// The profile that is played once for each drawn network.
const DRAWN: &str = "drawn";

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub name: String,
    /// The heading that it is reported under.
    #[serde(default = "first_section")]
    pub section: String,
    #[serde(default = "everyone")]
    pub contenders: Vec<Contender>,
    #[serde(default)]
    pub scenario: Scenario,
    #[serde(default)]
    pub targets: Vec<Target<Contender>>,
}

#[derive(Deserialize)]
struct File {
    profile: Vec<Profile>,
}

fn first_section() -> String {
    "Requests".into()
}

fn everyone() -> Vec<Contender> {
    Contender::value_variants().iter().copied().filter(|each| !each.is_in_browser()).collect()
}

pub fn select(options: &Options) -> Result<Vec<Profile>> {
    let file =
        if options.browser { include_str!("browser.toml") } else { include_str!("profiles.toml") };
    let all = toml::from_str::<File>(file)?.profile;
    let mut selected = Vec::new();
    for profile in crate::rig::pick(all, &options.profiles, |profile| &profile.name)? {
        if profile.name == DRAWN {
            selected.extend(draw(&profile, options));
            continue;
        }
        if profile.name != TRACE {
            selected.push(profile);
            continue;
        }
        if options.traces.is_empty() {
            eprintln!("No --trace was given, so no recorded network is played.");
        }
        for path in &options.traces {
            let (mut profile, trace) = (profile.clone(), Trace::load(path)?);
            profile.name = path.file_stem().unwrap_or_default().to_string_lossy().into();
            profile.scenario.seconds = trace.seconds();
            profile.scenario.trace = Some(trace);
            selected.push(profile);
        }
    }
    if options.targets_only {
        keep_what_targets_need(&mut selected, options.judged());
    }
    ensure!(!selected.is_empty(), "there is nothing to run");
    selected.into_iter().map(|profile| alter(profile, options)).collect()
}

fn draw(template: &Profile, options: &Options) -> impl Iterator<Item = Profile> {
    let first = options.first_draw.unwrap_or_else(|| rand::random_range(0..1_000_000_000));
    eprintln!("To draw these networks again: --first-draw {first} --draws {}", options.draws);
    (first..first + options.draws).map(|seed| Profile {
        name: format!("{DRAWN}-{seed}"),
        scenario: Scenario::drawn(seed),
        ..template.clone()
    })
}

fn keep_what_targets_need(profiles: &mut Vec<Profile>, judged: Contender) {
    let mut needed = Vec::new();
    for Profile { name, targets, .. } in profiles.iter() {
        for target in targets {
            needed.push((name.clone(), judged));
            needed.extend(target.rival(name).map(|(name, rival)| (name.to_owned(), rival)));
        }
    }
    for Profile { name, contenders, .. } in profiles.iter_mut() {
        contenders.retain(|&contender| needed.contains(&(name.clone(), contender)));
    }
    profiles.retain(|profile| !profile.contenders.is_empty());
}

fn alter(mut profile: Profile, options: &Options) -> Result<Profile> {
    if !options.contenders.is_empty() {
        profile.contenders.clone_from(&options.contenders);
    }
    if let Some(seconds) = options.seconds {
        profile.scenario.seconds = seconds.into();
    }
    if let Some(changes) = &options.set {
        let mut keys = toml::Table::try_from(&profile.scenario)?;
        let inline = format!("{{ {changes} }}");
        let parse = toml::de::ValueDeserializer::parse(&inline).and_then(toml::Table::deserialize);
        keys.extend(parse.context("--set")?);
        let trace = profile.scenario.trace.take();
        profile.scenario = Scenario { trace, ..keys.try_into().context("--set")? };
        profile.scenario.check().context("--set")?;
        // They were set for another network.
        profile.targets.clear();
    }
    Ok(profile)
}
