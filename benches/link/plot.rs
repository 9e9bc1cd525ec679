//! The results as SVG plots.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use plotters::coord::Shift;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;

use crate::results::{Results, Row};
use crate::rig::contender::Contender;
use crate::rig::figures::Figure;

type Panel<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Line = (Contender, Vec<(f64, f64)>);

const FONT: &str = "sans-serif";
const LOSSES: [(&str, f64); 4] =
    [("clean", 0.0), ("loss2", 2.0), ("loss10", 10.0), ("loss20", 20.0)];
const TAILS: [&str; 6] = ["loss2", "loss10", "loss20", "fades", "narrow", "policer"];
const ROUND_TIMES: [f64; 12] = [10., 20., 60., 100., 200., 500., 1e3, 2e3, 5e3, 1e4, 2e4, 5e4];

/// Draws the plots for which there are figures.
pub fn draw(results: &Results, folder: &Path) -> Result<()> {
    let (p99, bytes) = (by_loss(results, Figure::P99Ms), by_loss(results, Figure::Bytes));
    if !p99.is_empty() {
        let path = folder.join("loss.svg");
        let panels = page(&path, (960, 400), &p99)?.split_evenly((1, 2));
        let loss = Axis { label: "packet loss each way", end: 20.0, name: |x| format!("{x}%") };
        let ticks = LOSSES.map(|(_, percent)| percent);
        chart(&panels[0], "Round trip, 99th percentile (ms)", (&loss, &ticks), times(&p99), &p99)?;
        let scale = plotters::coord::types::RangedCoordf64::from(0.0..extremes(&bytes).1 * 1.1);
        chart(&panels[1], "Bytes on the wire for each request", (&loss, &ticks), scale, &bytes)?;
        panels[0].present()?;
    }
    let tails = TAILS.map(|profile| (profile, tails(results, profile)));
    let tails: Vec<_> = tails.into_iter().filter(|(_, lines)| !lines.is_empty()).collect();
    if let Some((_, first)) = tails.first() {
        let (path, rows) = (folder.join("tails.svg"), tails.len().div_ceil(3));
        let panels = page(&path, (960, 40 + 280 * rows as u32), first)?.split_evenly((rows, 3));
        let name = |nines: &f64| format!("{}", (1e3 - 1e3 * 0.1f64.powf(*nines)).round() / 10.0);
        let percentile = Axis { label: "percentile", end: 3.0, name };
        let ticks = [2f64.log10(), 1.0, 2.0, 3.0];
        for (panel, (profile, lines)) in panels.iter().zip(&tails) {
            let title = format!("{profile}: round trip (ms)");
            chart(panel, &title, (&percentile, &ticks), times(lines), lines)?;
        }
        panels[0].present()?;
    }
    Ok(())
}

fn by_loss(results: &Results, figure: Figure) -> Vec<Line> {
    let line = |&contender: &Contender| {
        let point = |&(profile, loss)| Some((loss, results.figure(profile, contender, figure)?));
        let points = LOSSES.iter().filter_map(point).filter(|(_, value)| value.is_finite());
        (contender, points.collect::<Vec<_>>())
    };
    Contender::value_variants().iter().map(line).filter(|(_, points)| points.len() > 1).collect()
}

/// Latency against the number of nines in the percentile.
fn tails(results: &Results, profile: &str) -> Vec<Line> {
    let line = |row: &Row| {
        let mut latency = row.latency.clone();
        let point = |nines: f64| Some((nines, latency.quantile(1.0 - 0.1f64.powf(nines))?));
        let points = (0..=60).map(|step| f64::from(step) / 20.0).filter_map(point);
        (row.contender, points.filter(|(_, time)| time.is_finite()).collect::<Vec<_>>())
    };
    let rows = results.rows.iter().filter(|row| row.profile == profile);
    rows.map(line).filter(|(_, points)| !points.is_empty()).collect()
}

fn extremes(lines: &[Line]) -> (f64, f64) {
    let values = lines.iter().flat_map(|(_, points)| points).map(|&(_, value)| value);
    values.fold((f64::MAX, 0.0), |(low, high), value| (low.min(value), high.max(value)))
}

/// A logarithmic scale that spans the lines.
fn times(lines: &[Line]) -> impl Ranged<ValueType = f64> + use<> {
    let (low, high) = extremes(lines);
    let range = low * 0.85..high * 1.15;
    let ticks = ROUND_TIMES.into_iter().filter(|tick| range.contains(tick)).collect();
    range.log_scale().with_key_points(ticks)
}

/// A white page with a legend along its top. Returns the rest of it.
fn page<'a>(path: &'a Path, size: (u32, u32), lines: &[Line]) -> Result<Panel<'a>> {
    let page = SVGBackend::new(path, size).into_drawing_area();
    page.fill(&WHITE)?;
    for (&(contender, _), x) in lines.iter().zip((30..).step_by(152)) {
        let (name, style) = look(contender);
        page.draw(&PathElement::new([(x, 20), (x + 24, 20)], style))?;
        page.draw(&Text::new(name, (x + 30, 13), (FONT, 17)))?;
    }
    Ok(page.margin(40, 0, 0, 0))
}

struct Axis {
    label: &'static str,
    end: f64,
    name: fn(&f64) -> String,
}

fn chart(
    panel: &Panel,
    title: &str,
    (x, ticks): (&Axis, &[f64]),
    y: impl Ranged<ValueType = f64>,
    lines: &[Line],
) -> Result<()> {
    let mut chart = ChartBuilder::on(panel)
        .caption(title, (FONT, 19))
        .margin(8)
        .margin_right(22)
        .x_label_area_size(44)
        .y_label_area_size(50)
        .build_cartesian_2d(Ticks((0.0..x.end).with_key_points(ticks.into())), Ticks(y))?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .y_labels(8)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_desc(x.label)
        .x_label_formatter(&x.name)
        .draw()?;
    for (contender, points) in lines {
        chart.draw_series(LineSeries::new(points.iter().copied(), look(*contender).1))?;
    }
    Ok(())
}

/// Gives a scale with chosen ticks the labels that plotters asks for and does not supply.
struct Ticks<R>(R);

impl<R: Ranged<ValueType = f64>> Ranged for Ticks<R> {
    type FormatOption = plotters::coord::ranged1d::NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        self.0.map(value, limit)
    }

    fn key_points<H: plotters::coord::ranged1d::KeyPointHint>(&self, hint: H) -> Vec<f64> {
        self.0.key_points(hint)
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.0.range()
    }
}

impl<R> ValueFormatter<f64> for Ticks<R> {
    fn format(value: &f64) -> String {
        format!("{value:.0}")
    }
}

/// Colours that stay apart for colour-blind readers.
fn look(contender: Contender) -> (&'static str, ShapeStyle) {
    let (name, colour, width) = match contender {
        Contender::Tcp => ("TCP (BBR)", RGBColor(60, 60, 60), 2),
        Contender::KcptunFast3 => ("kcptun fast3", RGBColor(230, 159, 0), 2),
        Contender::KcptunOneCopy => ("kcptun 1+1", RGBColor(213, 94, 0), 2),
        Contender::KcptunTwoCopies => ("kcptun 1+2", RGBColor(204, 121, 167), 2),
        Contender::Solo => ("tideover solo", RGBColor(86, 180, 233), 2),
        Contender::Paired => ("tideover paired", RGBColor(0, 90, 181), 4),
        Contender::Browser => ("Chromium's WebSocket", RGBColor(60, 60, 60), 2),
        Contender::BrowserEdge => ("tideover in Chromium", RGBColor(0, 90, 181), 4),
    };
    (name, colour.stroke_width(width))
}
