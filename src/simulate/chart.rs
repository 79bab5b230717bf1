//! Draws panels of bars and lines over one axis of time, as SVG.

use crate::time::{Micros, format_span};

const WIDTH: f64 = 860.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 44.0;
const PANEL: f64 = 112.0;
/// The part of a panel above its bars.
const HEADING: f64 = 34.0;

pub const GREY: &str = "#d3d9e0";
pub const BLUE: &str = "#1d63c9";
pub const ORANGE: &str = "#d9730d";

pub struct Chart {
    pub title: String,
    /// Each colour with its name.
    pub legend: Vec<(&'static str, &'static str)>,
    pub bin_width: Micros,
    pub panels: Vec<Panel>,
}

/// One panel of a chart. Each series of bars or lines is a value for each bin, and a colour.
pub struct Panel {
    pub title: String,
    pub summary: String,
    pub highest: u64,
    pub bars: Vec<(Vec<u64>, &'static str)>,
    pub lines: Vec<(Vec<u64>, &'static str)>,
}

impl Chart {
    pub fn draw(&self) -> String {
        let series = self.panels.iter().flat_map(|panel| panel.bars.iter().chain(&panel.lines));
        let used = series.map(|(figures, _)| figures.len()).fold(1, usize::max);
        let tick = [1, 2, 6, 10].into_iter().find(|step| used <= 9 * step).unwrap_or(20);
        let bins = used.next_multiple_of(tick);
        let bottom = TOP + PANEL * self.panels.len() as f64;
        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{0}\" viewBox=\"0 0 {WIDTH} {0}\" \
             font-family=\"sans-serif\" font-size=\"12\" fill=\"#26303b\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n",
            bottom + 34.0
        );
        svg += &text(LEFT, 26.0, "font-size=\"15\"", &self.title);
        for (index, (colour, name)) in self.legend.iter().enumerate() {
            let x = WIDTH - 12.0 - 92.0 * (self.legend.len() - index) as f64;
            svg += &format!(
                "<rect x=\"{x}\" y=\"15\" width=\"12\" height=\"12\" fill=\"{colour}\"/>\n"
            );
            svg += &text(x + 18.0, 26.0, "", name);
        }
        for (index, panel) in self.panels.iter().enumerate() {
            let scale = Scale {
                bins,
                highest: panel.highest.max(1),
                base: TOP + PANEL * (index + 1) as f64,
            };
            svg += &scale.frame(panel);
            svg.extend(panel.bars.iter().map(|(figures, colour)| scale.bars(figures, colour)));
            svg.extend(panel.lines.iter().map(|(figures, colour)| scale.line(figures, colour)));
        }
        for bin in (0..=bins).step_by(tick) {
            let label =
                if bin == 0 { "0".to_owned() } else { format_span(bin as u64 * self.bin_width) };
            let x = x_of(bin as f64, bins);
            svg += &format!("<path d=\"M{x:.1} {bottom}v5\" stroke=\"#8a96a3\"/>\n");
            svg += &text(x, bottom + 20.0, "text-anchor=\"middle\"", &label);
        }
        svg + "</svg>\n"
    }
}

fn x_of(bin: f64, bins: usize) -> f64 {
    LEFT + (WIDTH - LEFT - RIGHT) * bin / bins as f64
}

struct Scale {
    bins: usize,
    highest: u64,
    base: f64,
}

impl Scale {
    fn height(&self, figure: u64) -> f64 {
        (PANEL - HEADING) * figure as f64 / self.highest as f64
    }

    fn frame(&self, panel: &Panel) -> String {
        let top = self.base - PANEL + HEADING;
        let mut svg = text(LEFT, top - 8.0, "font-weight=\"bold\"", &panel.title);
        let at_right = "text-anchor=\"end\" fill=\"#5d6b7a\"";
        svg += &text(WIDTH - RIGHT, top - 8.0, at_right, &panel.summary);
        for (y, figure, colour) in [(top, self.highest, "#edf0f3"), (self.base, 0, "#8a96a3")] {
            svg += &format!("<path d=\"M{LEFT} {y}H{}\" stroke=\"{colour}\"/>\n", WIDTH - RIGHT);
            svg += &text(LEFT - 8.0, y + 4.0, at_right, &figure.to_string());
        }
        svg
    }

    /// Draws one series of bars. Any value above zero is drawn tall enough to see.
    fn bars(&self, figures: &[u64], colour: &str) -> String {
        let (width, base) = (0.88 * (x_of(1.0, self.bins) - LEFT), self.base);
        let bar = |(bin, &figure): (usize, &u64)| {
            let (x, height) = (x_of(bin as f64, self.bins), self.height(figure).max(2.0));
            format!("M{x:.1} {base}v-{height:.1}h{width:.1}V{base}z")
        };
        let path: String =
            figures.iter().enumerate().filter(|(_, figure)| **figure > 0).map(bar).collect();
        format!("<path d=\"{path}\" fill=\"{colour}\"/>\n")
    }

    fn line(&self, figures: &[u64], colour: &str) -> String {
        let point = |(bin, &figure): (usize, &u64)| {
            format!(
                "{:.1},{:.1} ",
                x_of(bin as f64 + 0.44, self.bins),
                self.base - self.height(figure)
            )
        };
        let points: String = figures.iter().enumerate().map(point).collect();
        format!(
            "<polyline points=\"{points}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\"/>\n"
        )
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
