//! The command line. A failure is one line on standard error and a non-zero exit.

pub mod demo;
mod keygen;
mod logging;
mod run;
mod source;

use std::{
    error::Error,
    io::{self, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};

use self::source::Source;
use crate::{
    config::{Config, Endpoint, Proxy},
    proxy,
};

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxies of a configuration file, or one given by flags
    Run(run::Run),
    /// Check a configuration file and its certificates
    Check(Source),
    /// Write a self-signed certificate and its key, for an origin's link
    Keygen(keygen::Keygen),
    /// Print the JSON schema of the configuration file
    Schema,
}

pub fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(run) => run.run(),
        Command::Check(source) => check(&source),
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

fn check(source: &Source) -> Outcome {
    let config = source.load()?;
    proxy::check(&config)?;
    let list = |endpoints: &[Endpoint]| {
        endpoints.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(", ")
    };
    for Proxy { listen, upstream, rules, .. } in &config.proxies {
        let routes = rules.routes.iter().count();
        println!("ok: {} -> {} (routes: {routes})", list(listen), list(upstream));
    }
    Ok(())
}

fn schema() -> Outcome {
    Ok(writeln!(io::stdout(), "{:#}", Config::schema().as_value())?)
}
