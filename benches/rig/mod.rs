//! What the benchmarks and the namespace tests share: hosts, a wire between them, the tunnels
//! that are compared, and a plain game to play through them.
#![allow(dead_code, reason = "each target that includes the rig uses a part of it")]

pub mod alarm;
pub mod browser;
pub mod contender;
pub mod dialects;
pub mod download;
pub mod drawn;
pub mod figures;
pub mod game;
pub mod host;
pub mod path;
pub mod payload;
pub mod players;
pub mod process;
pub mod pushes;
pub mod scenario;
pub mod table;
pub mod target;
pub mod trace;
pub mod trial;
pub mod wire;

use std::fs;

use anyhow::{Result, ensure};

/// The cases that the command line names, or all of them if it names none.
pub fn pick<T>(mut cases: Vec<T>, wanted: &[String], name: fn(&T) -> &String) -> Result<Vec<T>> {
    let names: Vec<_> = cases.iter().map(|case| name(case).as_str()).collect();
    for wanted in wanted {
        ensure!(
            names.contains(&wanted.as_str()),
            "there is no {wanted}, only {}",
            names.join(", ")
        );
    }
    cases.retain(|case| wanted.is_empty() || wanted.contains(name(case)));
    Ok(cases)
}

/// Prints the report, and saves it beside the JSON.
pub fn publish(folder: &std::path::Path, report: &str, json: &serde_json::Value) -> Result<()> {
    println!("\n{report}");
    fs::create_dir_all(folder)?;
    fs::write(folder.join("report.md"), report)?;
    fs::write(folder.join("results.json"), format!("{json:#}\n"))?;
    eprintln!("The results are in {}.", folder.display());
    Ok(())
}
