//! `tideover preset`: prints a built-in protocol description.

use std::io::{self, Write};

use clap::builder::PossibleValuesParser;

use super::error::CliResult;
use crate::protocol::{Description, Protocol};

#[derive(clap::Args)]
pub struct Preset {
    #[arg(ignore_case = true, value_parser = PossibleValuesParser::new(Protocol::PRESETS))]
    name: String,
}

impl Preset {
    /// The output can be pasted under a `[[proxy]]`, in place of its `protocol` key.
    pub fn run(self) -> CliResult {
        let mut out = io::stdout().lock();
        writeln!(out, "[proxy.protocol]")?;
        for line in Description::preset_text(&self.name)?.lines() {
            let (brackets, rest) = line.split_at(line.len() - line.trim_start_matches('[').len());
            let parent = if brackets.is_empty() { "" } else { "proxy.protocol." };
            writeln!(out, "{brackets}{parent}{rest}")?;
        }
        Ok(())
    }
}
