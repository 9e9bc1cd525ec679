//! The command line. A failure is one line on standard error and a non-zero exit.

pub mod demo;
mod edge;
mod error;
pub mod inspect;
mod keygen;
mod logging;
mod parent;
mod preset;
mod record;
mod run;
mod source;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use http::Method;

use self::{error::CliResult, source::Source};
use crate::{
    admin, app,
    config::{Admin, Config, Endpoint, Proxy},
};

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Play a small game on a bad network, with and without tideover
    Demo,
    /// Run the proxies of a configuration file, or one given by flags
    Run(run::Run),
    /// Carry a desktop game's traffic to the origin at its URL, and print the URL to dial instead
    Edge(edge::Edge),
    /// Check a configuration file and its certificates
    Check(Source),
    /// Write a self-signed certificate and its key, for an origin's link
    Keygen(keygen::Keygen),
    /// Stand in front of a game server, and write the messages that pass to a file for `inspect`
    Record(record::Record),
    /// Show how a configuration reads captured messages
    Inspect(inspect::Inspect),
    /// Print a built-in protocol description
    Preset(preset::Preset),
    /// Print the JSON schema of the configuration file
    Schema,
    /// Print a shell's completions for this command
    Completions { shell: clap_complete::Shell },
    /// Ask the sidecar that runs this configuration whether it is alive
    Health(Source),
    /// Tell the sidecar that runs this configuration to drain and exit
    Drain(Source),
}

pub fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Demo => demo::run(),
        Command::Run(run) => run.run(),
        Command::Edge(edge) => edge.run(),
        Command::Check(source) => check(&source),
        Command::Keygen(keygen) => keygen.run(),
        Command::Record(record) => record.run(),
        Command::Inspect(inspect) => inspect.run(),
        Command::Preset(preset) => preset.run(),
        Command::Schema => schema(),
        Command::Completions { shell } => completions(shell),
        Command::Health(source) => call_admin(&source, Method::GET, "/healthz"),
        Command::Drain(source) => call_admin(&source, Method::POST, "/drain"),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn check(source: &Source) -> CliResult {
    let config = source.load()?;
    app::check(&config)?;
    let list = |endpoints: &[Endpoint]| {
        endpoints.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(", ")
    };
    for Proxy { listen, upstream, rules, http, .. } in &config.proxies {
        let routes = rules.routes.iter().count() + http.routes.iter().count();
        println!("ok: {} -> {} (routes: {routes})", list(listen), list(upstream));
        let is_address = |server: &Endpoint| server.host.parse::<std::net::IpAddr>().is_ok();
        let is_lone = matches!(&upstream[..], [server] if is_address(server));
        if rules.names_player_in_login() && !rules.login_comes_first() && !is_lone {
            println!(
                "note: this login follows the server's handshake, too late to choose a server. With \
                 several, a reconnect may land on another, unless `player` is a query, header or cookie"
            );
        }
    }
    Ok(())
}

fn schema() -> CliResult {
    Ok(writeln!(io::stdout(), "{:#}", Config::schema().as_value())?)
}

fn completions(shell: clap_complete::Shell) -> CliResult {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "tideover", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

#[tokio::main(flavor = "current_thread")]
async fn call_admin(source: &Source, method: Method, path: &str) -> CliResult {
    let admin = Admin::find(source.present_file())?;
    let admin = admin.ok_or("this needs the admin port: set admin.listen")?;
    println!("{}", admin::client::call(&admin, method, path).await?);
    Ok(())
}
