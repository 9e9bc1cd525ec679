//! What the demo prints. Colour and the progress bar appear only on a terminal.

use std::io::{IsTerminal, Write, stdout};

use anstream::{print, println};
use clap::builder::styling::{AnsiColor, Style};

use super::{
    game::{Mode, Score},
    script::{Change, PLAYERS, PURCHASES, PUSHES, RETRY_AFTER, RULES, TICK, TICKS},
};

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const GOOD: Style = AnsiColor::Green.on_default().bold();
const BAD: Style = AnsiColor::Red.on_default().bold();
const WAVES: Style = AnsiColor::Yellow.on_default();
const SIDECAR: Style = AnsiColor::Cyan.on_default();

const BAR_WIDTH: u32 = 40;

pub fn introduce() {
    let waves = |length| format!("{WAVES}{}{WAVES:#}", "~".repeat(length));
    let tideover = format!("{SIDECAR}tideover{SIDECAR:#}");
    println!(
        "
{BOLD}One game, played three ways on the same bad network{BOLD:#} ({})

{PLAYERS} players make {PURCHASES} purchases in a shop that pushes {PUSHES} updates to them.
They double-tap now and then, and retry after {} s with no answer.
",
        waves(3),
        RETRY_AFTER.as_secs(),
    );
    for mode in Mode::ALL {
        let path = match mode {
            Mode::Direct => waves(31),
            Mode::Solo => format!("{} {tideover} ──", waves(19)),
            Mode::Paired => format!("── {tideover} {} {tideover} ──", waves(7)),
        };
        println!("  {BOLD}{:<8}{BOLD:#} players {path} shop", name(mode));
    }
    println!();
}

pub fn announce(change: &Change) {
    erase_progress();
    println!("  {DIM}{:>4.1} s{DIM:#}   {}", (TICK * change.tick).as_secs_f32(), change.story);
}

pub fn show_progress(tick: u32) {
    let done = (tick + 1) * BAR_WIDTH / TICKS;
    let (full, empty) = ("━".repeat(done as usize), "─".repeat((BAR_WIDTH - done) as usize));
    let seconds = (TICK * (tick + 1)).as_secs_f32();
    overwrite_line(&format!("  {seconds:>4.1} s   {SIDECAR}{full}{SIDECAR:#}{DIM}{empty}{DIM:#}"));
}

pub fn conclude(scores: &[Score]) {
    erase_progress();
    println!();
    let row = |label: &str, cell: &dyn Fn(&Score) -> String| {
        println!("  {label:<22}{}", scores.iter().map(cell).collect::<String>());
    };
    row("", &|score| format!("{BOLD}{:>9}{BOLD:#}", name(score.mode)));
    println!("  {DIM}{}{DIM:#}", "─".repeat(22 + 9 * scores.len()));
    row("purchases made", &|score| format!("{:>9}", score.purchases));
    row("purchases doubled", &|score| faults(score.doubled));
    row("requests unanswered", &|score| faults(score.unanswered));
    row("pushes lost", &|score| faults(score.pushes_lost));
    row("disconnects seen", &|score| faults(score.disconnects));

    println!("\nThe players and the shop were the same each time. tideover had these rules:\n");
    for line in RULES.lines().filter(|line| !line.is_empty()) {
        println!("  {DIM}{line}{DIM:#}");
    }
    // The program is named as it was typed, since after `cargo run` it is not on the PATH.
    let program = std::env::args_os().next().unwrap_or("tideover".into());
    println!(
        "
To try it on your own server, point a client at port 7000 and run:

  {BOLD}{} run --listen ws://127.0.0.1:7000 \\
      --upstream ws://127.0.0.1:9000 --protocol json-rpc{BOLD:#}
",
        program.display(),
    );
}

fn name(mode: Mode) -> &'static str {
    match mode {
        Mode::Direct => "direct",
        Mode::Solo => "solo",
        Mode::Paired => "paired",
    }
}

fn faults(count: usize) -> String {
    let style = if count == 0 { GOOD } else { BAD };
    format!("{style}{count:>9}{style:#}")
}

fn erase_progress() {
    overwrite_line(&" ".repeat(BAR_WIDTH as usize + 11));
}

fn overwrite_line(text: &str) {
    if stdout().is_terminal() {
        print!("{text}\r");
        let _ = stdout().flush();
    }
}
