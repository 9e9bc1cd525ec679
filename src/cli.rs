//! The command line. A failure is one line on standard error and a non-zero exit.

pub mod demo;
mod keygen;

use std::{
    error::Error,
    io::{self, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};

use crate::config::Config;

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
    /// Print the JSON schema of the configuration file
    Schema,
}

pub fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Keygen(keygen) => keygen.run(),
        Command::Schema => schema(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn schema() -> Outcome {
    Ok(writeln!(io::stdout(), "{:#}", Config::schema().as_value())?)
}
