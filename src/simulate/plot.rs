//! Draws offered and admitted traffic as SVG, a panel for each policy.

use super::{Outcome, Report};
use crate::time::format_span;

const WIDTH: f64 = 860.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 44.0;
const PANEL: f64 = 112.0;
/// The part of a panel above its bars.
const HEADING: f64 = 34.0;
const OFFERED: &str = "#d3d9e0";
const ADMITTED: &str = "#1d63c9";

pub fn draw(report: &Report) -> String {
    let timeline = &report.timeline;
    let used = timeline.all_series().map(Vec::len).fold(1, usize::max);
    let tick = [1, 2, 6, 10].into_iter().find(|step| used <= 9 * step).unwrap_or(20);
    let bins = used.next_multiple_of(tick);
    let scale = Scale { bins, highest: timeline.all_series().flatten().copied().fold(1, u64::max) };
    let bottom = TOP + PANEL * report.outcomes.len() as f64;
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{0}\" viewBox=\"0 0 {WIDTH} {0}\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"#26303b\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n",
        bottom + 34.0
    );
    svg += &text(
        LEFT,
        26.0,
        "font-size=\"15\"",
        &format!("Cost in each {}", format_span(timeline.bin_width)),
    );
    for (x, colour, name) in
        [(WIDTH - 196.0, OFFERED, "offered"), (WIDTH - 104.0, ADMITTED, "admitted")]
    {
        svg +=
            &format!("<rect x=\"{x}\" y=\"15\" width=\"12\" height=\"12\" fill=\"{colour}\"/>\n");
        svg += &text(x + 18.0, 26.0, "", name);
    }
    for (index, outcome) in report.outcomes.iter().enumerate() {
        let base = TOP + PANEL * (index + 1) as f64;
        svg += &scale.frame(base, outcome);
        svg += &scale.bars(base, &timeline.offered, OFFERED);
        svg += &scale.bars(base, &timeline.admitted[index], ADMITTED);
    }
    for bin in (0..=bins).step_by(tick) {
        let label =
            if bin == 0 { "0".to_owned() } else { format_span(bin as u64 * timeline.bin_width) };
        svg += &format!("<path d=\"M{:.1} {bottom}v5\" stroke=\"#8a96a3\"/>\n", scale.x(bin));
        svg += &text(scale.x(bin), bottom + 20.0, "text-anchor=\"middle\"", &label);
    }
    svg + "</svg>\n"
}

struct Scale {
    bins: usize,
    highest: u64,
}

impl Scale {
    fn x(&self, bin: usize) -> f64 {
        LEFT + (WIDTH - LEFT - RIGHT) * bin as f64 / self.bins as f64
    }

    fn frame(&self, base: f64, outcome: &Outcome) -> String {
        let top = base - PANEL + HEADING;
        let mut svg = String::new();
        let burst = outcome.rules.iter().max_by_key(|rule| rule.worst_burst);
        let burst = burst.map(|rule| format!(", at worst {} in {}", rule.worst_burst, rule.per));
        let summary = format!(
            "{} admitted, {} denied{}",
            outcome.admitted,
            outcome.denied,
            burst.unwrap_or_default()
        );
        svg += &text(LEFT, top - 8.0, "font-weight=\"bold\"", &outcome.name);
        svg += &text(WIDTH - RIGHT, top - 8.0, "text-anchor=\"end\" fill=\"#5d6b7a\"", &summary);
        for (y, figure, colour) in [(top, self.highest, "#edf0f3"), (base, 0, "#8a96a3")] {
            svg += &format!("<path d=\"M{LEFT} {y}H{}\" stroke=\"{colour}\"/>\n", WIDTH - RIGHT);
            svg += &text(
                LEFT - 8.0,
                y + 4.0,
                "text-anchor=\"end\" fill=\"#5d6b7a\"",
                &figure.to_string(),
            );
        }
        svg
    }

    /// Anything at all is drawn high enough to see.
    fn bars(&self, base: f64, costs: &[u64], colour: &str) -> String {
        let width = 0.88 * (self.x(1) - self.x(0));
        let bar = |(bin, &cost): (usize, &u64)| {
            let height = ((PANEL - HEADING) * cost as f64 / self.highest as f64).max(2.0);
            format!("M{:.1} {base}v-{height:.1}h{width:.1}V{base}z", self.x(bin))
        };
        let path: String =
            costs.iter().enumerate().filter(|(_, cost)| **cost > 0).map(bar).collect();
        format!("<path d=\"{path}\" fill=\"{colour}\"/>\n")
    }
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    let content = content
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace(char::is_control, " ");
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{content}</text>\n")
}
