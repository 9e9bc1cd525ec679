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
        let text = Description::preset_text(&self.name)?.replace("\n[", "\n[proxy.protocol.");
        Ok(write!(io::stdout(), "[proxy.protocol]\n{text}")?)
    }
}
