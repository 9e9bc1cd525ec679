//! Markdown tables that also line up in a terminal.

/// The first row is the heading.
pub fn markdown(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    [&rows[0], &rule].into_iter().chain(&rows[1..]).map(line).collect()
}

/// About three significant digits, and no decimals on a whole number.
pub fn number(value: f64) -> String {
    match value.abs() {
        f64::INFINITY => "never".into(),
        size if size >= 100.0 || size.fract() == 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
