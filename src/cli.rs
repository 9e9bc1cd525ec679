//! The command line. A failure is one line on standard error and a non-zero exit.

pub mod demo;
mod keygen;

use std::{error::Error, process::ExitCode};

use clap::{Parser, Subcommand};

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a self-signed certificate and its key, for an origin's link
    Keygen(keygen::Keygen),
}

pub fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Keygen(keygen) => keygen.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
