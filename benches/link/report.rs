//! The results as Markdown.

use std::collections::BTreeSet;

use crate::results::{Results, Row};
use crate::rig::figures::Figure;
use crate::rig::table::{markdown, number};
use crate::rig::target::{self, Verdict};

/// A trial in which anything ran later than this is suspect.
const TOLERABLE_LATENESS_MS: f64 = 1.0;

pub fn write(results: &Results, verdicts: &[Verdict]) -> String {
    let sections = results.rows.chunk_by(|a, b| a.section == b.section).map(section);
    sections.chain([target::table(verdicts), health(results)]).collect::<Vec<_>>().join("\n")
}

fn section(rows: &[Row]) -> String {
    let mut columns: BTreeSet<_> = rows.iter().flat_map(|row| row.figures.keys()).collect();
    columns.retain(|figure| !Figure::FAULTS.contains(figure) && !Figure::LATENESS.contains(figure));
    let labels = columns.iter().map(|figure| figure.label());
    let heading = ["profile", "contender"].into_iter().chain(labels).chain(["faults"]);
    let mut table = vec![heading.map(String::from).collect()];
    for row in rows {
        let cell = |figure: &&Figure| row.figures.get(figure).copied().map(number);
        let mut cells = vec![row.profile.clone(), row.contender.to_string()];
        cells.extend(columns.iter().map(cell).map(Option::unwrap_or_default));
        cells.push(faults(row));
        table.push(cells);
    }
    format!("## {}\n\n{}", rows[0].section, markdown(&table))
}

fn faults(row: &Row) -> String {
    let counts = Figure::FAULTS.map(|fault| (row.figures.get(&fault).copied(), fault.label()));
    let failures = (Some(row.failures.len() as f64), "trials failed");
    let named = counts.into_iter().chain([failures]).filter_map(|(count, label)| {
        count.filter(|&count| count > 0.0).map(|count| format!("{count} {label}"))
    });
    named.reduce(|all, next| format!("{all}, {next}")).unwrap_or("none".into())
}

/// Whether the harness itself kept time.
fn health(results: &Results) -> String {
    let late = |row: &Row, figure| row.figures.get(&figure).copied().unwrap_or_default();
    let worst = |figure| results.rows.iter().map(|row| late(row, figure)).fold(0.0, f64::max);
    let [wire, sender, programs] = Figure::LATENESS.map(worst);
    let mut text = format!(
        "At the 99th percentile of the worst trial, the wire ran {wire:.2} ms late and the \
         sender {sender:.2} ms.\nThe contenders waited at most {programs:.2} ms for a processor, \
         on average.\n"
    );
    let starved = results.rows.iter().filter(|row| {
        Figure::LATENESS.iter().any(|&figure| late(row, figure) > TOLERABLE_LATENESS_MS)
    });
    let starved: Vec<_> = starved.map(|row| format!("{} {}", row.profile, row.contender)).collect();
    if !starved.is_empty() {
        text += &format!("STARVED, so try a lower --load: {}.\n", starved.join(", "));
    }
    text
}
